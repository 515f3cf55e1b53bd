"""How a tensor is stored, how its numbers are found, and the formats that name a choice of each."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pipeline.records import Auto, Dtype, Record, optional

Kind = Literal["float", "int8", "int6", "int5", "int4", "iq4_nl", "fp8", "nvfp4"]
Format = Literal["none", "int8", "int4", "int4_awq", "int4_gptq", "auto", "int8_sq", "fp8", "w4a8_awq", "nvfp4"]
HeadFormat = Literal["none", "int8", "int4", "fp8"]
KvFormat = Literal["none", "fp8"]
NVFP4_GROUP = 16
_BITS = {"float": 16, "int8": 8, "int6": 6, "int5": 5, "int4": 4, "iq4_nl": 4, "fp8": 8, "nvfp4": 4}
UNIFIED = "huggingface"  # the layout of ModelOpt's unified checkpoint


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How one linear module is stored. An engine that runs a scheme runs it whichever method made it."""

    weights: Kind = "float"
    group: int | None = None  # how many columns share a scale; None is a whole row, or more
    inputs: Kind = "float"  # what its input is rounded to, with a calibrated scale

    @property
    def takes_group_size(self) -> bool:
        """Whether `quantize.group_size` chooses the group. Presets and engines leave it out of such a scheme."""
        return self.weights == "int4"

    @property
    def bytes_per_weight(self) -> float | None:
        """About, with the scales. None for floats, which keep the model's own type."""
        if self.weights == "float":
            return None
        return 1.0 if self.bits == 8 else self.bits / 8 + 0.1

    @property
    def bits(self) -> int:
        return _BITS[self.weights]

    @property
    def supergroup(self) -> int | None:
        """The scales of so many columns are themselves 8-bit integers, with one scale between them."""
        return 256 if self.weights == "int6" else None

    def fits(self, rows: int, columns: int) -> bool:
        """A checkpoint packs 4-bit integers by pairs of rows."""
        return columns % (self.supergroup or self.group or 1) == 0 and not (self.weights == "int4" and rows % 2)


@dataclass(frozen=True, kw_only=True)
class Method:
    """What is done besides rounding to nearest."""

    smoothing: Literal["none", "awq", "smoothquant", "pivots"] = "none"  # moves size from the input into the weights
    clip: bool = False  # narrows each group's range where that lowers the error of the output
    compensate: bool = False  # GPTQ, on searched scales: later columns make up for the errors of earlier ones
    search: bool = False  # chooses a scheme for each module, within a budget


@dataclass(frozen=True, kw_only=True)
class Preset:
    scheme: Scheme
    method: Method = Method()
    # The gate's defaults: the largest KL and the least top-1 agreement that the format may cost. Small models lose the
    # most, so each is about twice the loss of SmolLM2-135M. A lost layer can fit in that, so weights are checked apart.
    max_kl: float
    min_top1: float
    nearest: tuple[Format, ...] = ()  # what to suggest for an engine that does not take it, best first

    @property
    def calibrated(self) -> bool:
        """Whether it runs the model on the calibration text."""
        return self.scheme.inputs != "float" or self.method != Method()


FLOAT = Scheme()
INT8 = Scheme(weights="int8")
INT4 = Scheme(weights="int4")
FP8 = Scheme(weights="fp8", inputs="fp8")
_GPTQ = Method(smoothing="pivots", compensate=True)

PRESETS: dict[Format, Preset] = {
    "none": Preset(scheme=FLOAT, max_kl=0.0, min_top1=1.0),
    "int8": Preset(scheme=INT8, max_kl=0.015, min_top1=0.92, nearest=("fp8", "int4_awq")),
    "int4": Preset(scheme=INT4, max_kl=0.7, min_top1=0.55, nearest=("int4_awq", "int8", "fp8")),
    "int4_awq": Preset(
        scheme=INT4,
        method=Method(smoothing="awq", clip=True),
        max_kl=0.4,
        min_top1=0.65,
        nearest=("int4", "int8", "fp8"),
    ),
    "int4_gptq": Preset(scheme=INT4, method=_GPTQ, max_kl=0.3, min_top1=0.68, nearest=("int4_awq", "int8", "fp8")),
    # Its limits are for the smallest budget.
    "auto": Preset(
        scheme=INT4,
        method=replace(_GPTQ, search=True),
        max_kl=0.35,
        min_top1=0.65,
        nearest=("int4_gptq", "int4_awq", "int8", "fp8"),
    ),
    "int8_sq": Preset(
        scheme=Scheme(weights="int8", inputs="int8"),
        method=Method(smoothing="smoothquant"),
        max_kl=0.3,
        min_top1=0.7,
        nearest=("int8", "fp8"),
    ),
    "fp8": Preset(scheme=FP8, max_kl=0.07, min_top1=0.82, nearest=("int8",)),
    "w4a8_awq": Preset(
        scheme=Scheme(weights="int4", inputs="fp8"),
        method=Method(smoothing="awq"),
        max_kl=0.6,
        min_top1=0.6,
        nearest=("int4_awq", "int8"),
    ),
    "nvfp4": Preset(
        scheme=Scheme(weights="nvfp4", group=NVFP4_GROUP, inputs="nvfp4"),
        max_kl=0.9,
        min_top1=0.5,
        nearest=("int4_awq", "int8"),
    ),
}


class Quantization(Record):
    """The settings under `quantize`, with every `auto` resolved."""

    format: Format
    group_size: int | None = None
    kv_cache: KvFormat = "none"
    head: HeadFormat | Auto = "none"  # `auto` leaves it to the search
    exclude: tuple[str, ...] = ()
    max_mb: float | None = optional()
    max_kl: float | None = optional()
    importance: bool | None = optional()  # each column's is gathered, for an engine that rounds for itself

    @property
    def rounds(self) -> bool:
        """Whether anything at all is quantized."""
        return not self.format == self.head == self.kv_cache == "none"

    @property
    def preset(self) -> Preset:
        return PRESETS[self.format]

    @property
    def method(self) -> Method:
        return self.preset.method

    @property
    def scheme(self) -> Scheme:
        """Of the blocks' modules, but for those that are excluded."""
        return self._grouped(self.preset.scheme)

    @property
    def head_scheme(self) -> Scheme:
        """For a head that is searched for, the widest that it may get."""
        if self.head == "auto":
            return INT8
        return FLOAT if self.head == "none" else self._grouped(Scheme(weights=self.head))

    @property
    def rescales_inputs(self) -> bool:
        return self.method.smoothing != "none"

    @property
    def rounds_activations(self) -> bool:
        return self.scheme.inputs != "float" or self.kv_cache != "none"

    @property
    def calibrated(self) -> bool:
        return self.preset.calibrated or self.kv_cache != "none" or bool(self.importance)

    @property
    def calibration_shape(self) -> tuple[int, int]:
        """How many samples the method wants, and how many tokens in each."""
        return (64, 256) if self.method.compensate or self.importance else (16, 128)

    def without_head(self) -> "Quantization":
        """All that calibration depends on. The head is rounded, and a budget is spent, afterwards."""
        group_size = self.group_size if self.preset.scheme.takes_group_size else None
        return replace(self, head="none", group_size=group_size, max_mb=None, max_kl=None)

    def _grouped(self, scheme: Scheme) -> Scheme:
        return replace(scheme, group=self.group_size) if scheme.takes_group_size else scheme


class CheckpointRequirements(Record):
    """What an engine requires of its checkpoint. Nothing else about the engine enters the key of `calibrate`."""

    layout: str = UNIFIED  # or the name of the engine whose own tools write it
    # The type to calibrate and export in. None leaves it to `calibrate`: float32 on a CPU, 16 bits on a GPU.
    dtype: Dtype | None = None
    # Roles (see `Block.linears`) whose input the engine cannot rescale, so smoothing must leave them alone.
    unsmoothed: tuple[str, ...] = ()
    signed_scales: bool = True  # a sign lets a group's peak have the one further integer that lies below zero
    choices: tuple[Scheme, ...] = ()  # for `quantize=auto`
    # `one`: the engine ignores calibrated scales of an FP8 cache, so the checkpoint and its simulation must have 1.
    kv_scales: Literal["calibrated", "one"] = "calibrated"
    # For an engine's own layout: parallelism, toolchain and whatever else changes the files.
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def unified(self) -> bool:
        """Only then can we read the checkpoint back, and simulate it."""
        return self.layout == UNIFIED
