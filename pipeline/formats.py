"""How a tensor is stored, how its numbers are found, and the formats that name a choice of each."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["float", "int8", "int4", "fp8", "nvfp4"]
Format = Literal["none", "int8", "int4", "int4_awq", "int8_sq", "fp8", "w4a8_awq", "nvfp4"]
NVFP4_GROUP = 16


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
        return {"float": None, "int8": 1.0, "fp8": 1.0, "int4": 0.6, "nvfp4": 0.6}[self.weights]


@dataclass(frozen=True, kw_only=True)
class Method:
    """What is done besides rounding to nearest."""

    smoothing: Literal["none", "awq", "smoothquant"] = "none"  # moves outliers from the input into the weights
    clip: bool = False  # narrows each group's range where that lowers the error of the output


@dataclass(frozen=True, kw_only=True)
class Preset:
    scheme: Scheme
    method: Method = Method()
    # The gate's defaults: the largest KL and the least top-1 agreement that the format may cost. Small models lose the
    # most, so each is two to three times the loss of SmolLM2-135M: loose for a sound build, and far below a broken one.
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
