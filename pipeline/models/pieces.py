"""The smallest pieces of a model's description. See `decoder.py`."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from pipeline.models.features import Feature, present
from pipeline.records import Record, optional

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
RopeKind = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]


class Projection(Record):
    """Rows of a linear module: all of them, unless the family keeps several projections in one module."""

    module: str  # its name in transformers
    first_row: int = 0
    rows: int
    columns: int
    bias: bool
    keep_float: bool = False  # it is small, and steers much else, so no format rounds it

    @property
    def span(self) -> slice:
        return slice(self.first_row, self.first_row + self.rows)


@dataclass(frozen=True)
class Stack:
    """Projections of one input, one below the other, as the single matrix that an engine multiplies by."""

    parts: tuple[Projection, ...]

    @classmethod
    def of(cls, *projections: Projection) -> Self:
        """Neighbouring rows of one module become one part."""
        parts = [projections[0]]
        for projection in projections[1:]:
            last = parts[-1]
            if projection.module == last.module and projection.first_row == last.span.stop:
                parts[-1] = replace(last, rows=last.rows + projection.rows)
            else:
                parts.append(projection)
        return cls(tuple(parts))

    @property
    def shape(self) -> tuple[int, int]:
        """[out, in]"""
        return sum(part.rows for part in self.parts), self.parts[0].columns

    @property
    def modules(self) -> list[str]:
        return [part.module for part in self.parts]


class Norm(Record):
    module: str
    kind: Literal["rms", "layer"]
    eps: float
    offset: float = 0.0  # is added to the stored weight
    weighted: bool = True  # False: it has no weight

    @property
    def features(self) -> frozenset[Feature]:
        return frozenset({Feature.RMS_NORM if self.kind == "rms" else Feature.LAYER_NORM})


class Rope(Record):
    """Pair i of a head's first `dims` channels rotates by `position * frequencies[i]`, and grows by `magnitude`."""

    theta: float
    dims: int
    interleaved: bool  # pairs are (2i, 2i + 1), rather than (i, i + dims / 2)
    slowdown: tuple[float, ...]  # by how much scaling divides each frequency
    magnitude: float
    valid_up_to: int | None  # past this many tokens transformers changes the frequencies
    # The scaling that gave `slowdown`, for engines that derive it themselves.
    kind: RopeKind
    factor: float
    original_length: int
    own_ramp: bool  # YaRN blends over other pairs than it does by default
    fractional_ramp: bool = False  # the ends of that blend are not rounded to whole pairs
    ignored: tuple[str, ...] | None = optional()  # parameters in config.json that transformers does not read

    @property
    def frequencies(self) -> list[float]:
        return [self.theta ** (-2 * pair / self.dims) / factor for pair, factor in enumerate(self.slowdown)]

    @property
    def features(self) -> frozenset[Feature]:
        return present(
            {
                Feature.ROPE: True,
                Feature.ROPE_INTERLEAVED: self.interleaved,
                Feature.ROPE_LINEAR: self.kind == "linear",
                Feature.ROPE_DYNAMIC: self.kind == "dynamic",
                Feature.ROPE_LLAMA3: self.kind == "llama3",
                Feature.ROPE_LONGROPE: self.kind == "longrope",
                Feature.ROPE_YARN: self.kind == "yarn",
                Feature.YARN_RAMP: self.own_ramp,
                Feature.YARN_FRACTIONS: self.fractional_ramp,
                Feature.ROPE_PROPORTIONAL: self.kind == "proportional",
            }
        )


@dataclass(frozen=True)
class Siblings:
    """Modules that read one input. Those that are quantized share a format, and their smoothing."""

    norm: Norm | None  # that makes the input, and can take the smoothing in
    projections: tuple[Projection, ...]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(projection.module for projection in self.projections))

    @property
    def quantized(self) -> list[str]:
        return list(dict.fromkeys(projection.module for projection in self.projections if not projection.keep_float))


def by_role(**projections: Projection | None) -> dict[str, Stack]:
    return {role: Stack.of(projection) for role, projection in projections.items() if projection}


def given(**norms: Norm | None) -> dict[str, Norm]:
    return {role: norm for role, norm in norms.items() if norm}
