"""What a model computes, stated so that no writer or runner needs to know its family.

These records are stored in `checkpoint.json` and `manifest.json`. So a new field needs a default that means what the
stored ones meant, and it needs a `Feature`, so that engines which do not read it refuse the models that set it.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from pipeline.errors import UnsupportedError
from pipeline.models.features import Feature, present
from pipeline.records import Record

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
RopeKind = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"]


class Projection(Record):
    """Rows of a linear module: all of them, unless the family keeps several projections in one module."""

    module: str  # its name in transformers
    first_row: int = 0
    rows: int
    columns: int
    bias: bool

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
            }
        )


class Attention(Record):
    """Causal attention. Queries and keys are normalised head by head, if at all, and then rotated."""

    module: str
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # the factor on q . k
    window: int | None = None  # how many tokens a token sees, itself included
    rope: Rope | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    @property
    def inputs(self) -> Stack:
        return Stack.of(self.q, self.k, self.v)

    @property
    def linears(self) -> dict[str, Stack]:
        apart = {"q": self.q, "k": self.k, "v": self.v, "o": self.o}
        return {"qkv": self.inputs} | {role: Stack.of(projection) for role, projection in apart.items()}

    @property
    def features(self) -> frozenset[Feature]:
        own = present(
            {
                Feature.ROPE_PARTIAL: self.rope is not None and self.rope.dims < self.head_dim,
                Feature.SLIDING_WINDOW: bool(self.window),
                Feature.ATTENTION_SCALE: self.scale != self.head_dim**-0.5,
                Feature.FREE_HEAD_DIM: self.q.rows != self.q.columns,
                Feature.QK_NORM: bool(self.q_norm or self.k_norm),
                Feature.QKV_BIAS: self.q.bias or self.k.bias or self.v.bias,
                Feature.OUTPUT_BIAS: self.o.bias,
            }
        )
        return own.union(*(part.features for part in (self.rope, self.q_norm, self.k_norm) if part))


class Mlp(Record):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    gate: Projection | None = None
    up: Projection
    down: Projection
    activation: Activation

    @property
    def inputs(self) -> Stack:
        return Stack.of(self.gate, self.up) if self.gate else Stack.of(self.up)

    @property
    def linears(self) -> dict[str, Stack]:
        gated = {"gate_up": self.inputs, "gate": Stack.of(self.gate)} if self.gate else {}
        return gated | {"up": Stack.of(self.up), "down": Stack.of(self.down)}

    @property
    def features(self) -> frozenset[Feature]:
        return present(
            {
                Feature.GATED_MLP: self.gate is not None,
                Feature.PLAIN_MLP: self.gate is None,
                Feature.MLP_BIAS: self.up.bias or self.down.bias,
                Feature[self.activation.upper()]: True,
            }
        )


class Block(Record):
    """`x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`."""

    mixer_norm: Norm
    mixer: Attention
    ffn_norm: Norm
    ffn: Mlp

    @property
    def linears(self) -> dict[str, Stack]:
        """By role: `q`, `k`, `v`, `o`, `gate`, `up` and `down`, and the stacks `qkv` and `gate_up`.

        An engine takes the form that it multiplies by, whichever form the family stores.
        """
        return self.mixer.linears | self.ffn.linears

    @property
    def normed_inputs(self) -> list[tuple[Norm, Stack]]:
        """Each norm with the projections that read it. These siblings share a format and their smoothing."""
        return [(self.mixer_norm, self.mixer.inputs), (self.ffn_norm, self.ffn.inputs)]

    @property
    def modules(self) -> list[Projection]:
        """Each linear module that the block stores, whole."""
        return [*self.mixer.inputs.parts, self.mixer.o, *self.ffn.inputs.parts, self.ffn.down]

    @property
    def features(self) -> frozenset[Feature]:
        return self.mixer_norm.features | self.mixer.features | self.ffn_norm.features | self.ffn.features


class _Outline(Record):
    """What the config of every model tells."""

    family: str
    vocab: int
    hidden: int
    max_positions: int
    tied: bool  # the head is the embedding
    dtype: str  # of the stored weights
    head_outliers: bool = False  # the head's input has a few huge channels, which makes rounding it costly


class Decoder(_Outline):
    """A model of a described family: `head(final_norm(blocks(embedding + positions)))`."""

    embedding: str
    positions: str | None = None  # the module of learned positions
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: str

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def ropes(self) -> list[Rope]:
        """Each distinct RoPE. There is at most one, unless the blocks are uneven."""
        return list(dict.fromkeys(block.mixer.rope for block in self.blocks if block.mixer.rope))

    @property
    def smallest_window(self) -> int | None:
        return min((block.mixer.window for block in self.blocks if block.mixer.window), default=None)

    @property
    def input_widths(self) -> set[int]:
        """The column counts of the linear layers, which a quantization group must divide."""
        return {module.columns for block in self.blocks for module in block.modules}

    @property
    def parameters(self) -> int:
        """About how many weights there are; norms and biases are left out."""
        body = sum(module.rows * module.columns for block in self.blocks for module in block.modules)
        return body + (1 if self.tied else 2) * self.vocab * self.hidden

    @property
    def cache_width(self) -> int:
        """How many numbers the KV cache holds for one token."""
        return sum(block.mixer.k.rows + block.mixer.v.rows for block in self.blocks)

    @property
    def features(self) -> frozenset[Feature]:
        own = present(
            {
                Feature.LEARNED_POSITIONS: self.positions is not None,
                Feature.NOPE: self.positions is None and not all(block.mixer.rope for block in self.blocks),
                Feature.UNEVEN_BLOCKS: len(set(map(_pattern, self.blocks))) > 1 or len(self.ropes) > 1,
            }
        )
        return own.union(self.final_norm.features, *(block.features for block in self.blocks))

    def described(self) -> "Decoder":
        """For code that reads blocks. Planning sends it no opaque model."""
        return self


class Opaque(_Outline):
    """A dense model of a family that is not described. Only its sizes are known, and those by their usual names."""

    blocks: ClassVar[tuple[Block, ...]] = ()
    ropes: ClassVar[tuple[Rope, ...]] = ()
    features: ClassVar[frozenset[Feature]] = frozenset({Feature.OPAQUE})

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int

    @property
    def input_widths(self) -> set[int]:
        return {self.hidden, self.heads * self.head_dim, self.ffn}

    @property
    def parameters(self) -> int:
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        gated_mlp = 3 * self.hidden * self.ffn
        return self.layers * (attention + gated_mlp) + (1 if self.tied else 2) * self.vocab * self.hidden

    @property
    def cache_width(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def described(self) -> Decoder:
        raise UnsupportedError(f"The {self.family} family is not described.", "docs/engines.md lists those that are.")


Model = Decoder | Opaque


def _pattern(block: Block) -> tuple[object, ...]:
    """What the blocks of a model have in common, unless they are uneven. Engines may then read it from the first."""
    shapes = tuple((module.rows, module.columns, module.bias) for module in block.modules)
    norms = (block.mixer_norm, block.mixer.q_norm, block.mixer.k_norm, block.ffn_norm)
    return shapes, block.mixer.head_dim, block.ffn.activation, *(norm and (norm.kind, norm.eps) for norm in norms)
