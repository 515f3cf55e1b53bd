"""What an engine declares about itself, and what it does.

`configure` reads the declarations on every run, so an engine imports its library only inside the methods of `WORK`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from pipeline import machine
from pipeline.budget import Packaging
from pipeline.engines.options import Options
from pipeline.errors import ConfigError, UnsupportedError
from pipeline.formats import INT8, PRESETS, CheckpointRequirements, Format, Quantization, Scheme
from pipeline.limits import Limits
from pipeline.models.decoder import Model
from pipeline.models.features import Feature
from pipeline.settings import Config, CorpusSettings

if TYPE_CHECKING:
    from pipeline.checkpoints.requantized import Requantized
    from pipeline.engines.jobs import BuildJob, OpenJob
    from pipeline.manifest import Manifest
    from pipeline.quantization.job import CalibrateJob
    from pipeline.runtime.runner import Runner
    from pipeline.text.embedded import EmbeddedText

STRICT_KL = 1e-4
WORK = ("calibrate", "build", "open", "requantized", "embedded_text", "export")
_PLANNING = ("check", "check_model", "max_engine_kl", "own_format", "packaging")  # what they decide is in the specs
# A stage's cache key covers what these methods import only if the stage calls them.
ON_DEMAND = (*WORK, *_PLANNING)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    features: frozenset[Feature]  # those that it builds
    # For an engine with fixed graphs: the families that it has one for, and the features that each graph computes.
    # None: it writes its graph from the description, so it builds a family that it has never heard of.
    families: Mapping[str, frozenset[Feature]] | None = None
    schemes: tuple[Scheme, ...] = ()  # those that it runs in the blocks, whichever method made them
    named_formats: tuple[Format, ...] = ()  # for an engine whose own tools quantize, or ask how it was done
    heads: tuple[str, ...] = ("none",)  # values of quantize.head
    kv_caches: tuple[str, ...] = ("none",)  # values of quantize.kv_cache
    group_sizes: tuple[int, ...] = (128, 64, 32)  # in the order that `auto` tries them
    dtypes: tuple[str, ...]  # values of engine.dtype, besides `auto`
    beams: bool = True
    runtime_lora: bool = False
    attention_sinks: bool = False  # real eviction, for RoPE models
    prompt_table: bool = False

    @property
    def formats(self) -> tuple[Format, ...]:
        """The values of `quantize` that it takes."""
        return tuple(
            name for name, preset in PRESETS.items() if preset.scheme in self.schemes or name in self.named_formats
        )


@dataclass(frozen=True)
class Missing:
    """Something that this machine misses, and the command that mends it."""

    problem: str
    remedy: str


@dataclass(frozen=True)
class Suggestion:
    """A setting that trades some precision for speed on certain hardware."""

    override: str
    effect: str


@dataclass(frozen=True)
class OwnFormat:
    """A format that an engine rounds to by itself, and the gate's defaults for it, as in `Preset`."""

    name: str
    max_kl: float
    min_top1: float


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What an open engine holds on its device, in bytes."""

    weights: float
    cache_number: float = 2  # for each number in the KV cache
    reserves_cache: bool = False  # for its limits, at once. Otherwise the cache grows with the text.
    mapped: float = 0  # its file, beside `weights`. The system takes these pages back when it needs them.
    library: float = 1.5e8  # on the host


@dataclass(frozen=True, kw_only=True)
class Target(Generic[Options]):
    """All that is known before any weights move."""

    config: Config
    options: Options
    model: Model
    recipe: Quantization
    limits: Limits
    runtime_adapters: tuple[dict[str, Any], ...]  # their adapter_config.json

    @property
    def calibration_shape(self) -> tuple[int, int]:
        """The recipe's, with samples no longer than the model's positions."""
        size, length = self.recipe.calibration_shape
        return size, min(length, self.model.max_positions)

    @property
    def calibration(self) -> CorpusSettings:
        """`quantize.calib`, with every `auto` resolved."""
        return self.config.quantize.calib.corpus(*self.calibration_shape)


class Engine(ABC, Generic[Options]):
    """An engine's `engine.py` holds one of these as `ENGINE`."""

    name: str
    title: str
    options: type[Options]
    capabilities: Capabilities  # all that it can take, as the support table shows it
    libraries: tuple[str, ...]  # distributions whose versions change what it builds or computes
    extra: str | None = None  # the extra of this package that installs them, if one does
    notes: tuple[str, ...] = ()  # for the summary and the card of each of its builds

    def capabilities_with(self, options: Options) -> Capabilities:
        """What it takes with these options."""
        return self.capabilities

    def missing(self, options: Options) -> list[Missing]:
        missing = [name for name in self.libraries if machine.version(name) is None]
        remedy = machine.install_command(self.extra, *self.libraries)
        return [Missing(f"{name} is not installed.", remedy) for name in missing]

    def suggestions(self, hardware: machine.Hardware) -> list[Suggestion]:
        return []

    def warnings(self, options: Options) -> list[str]:
        """For the verdict: what the options ask for, and this machine cannot measure."""
        return []

    def check_model(self, model: Model, limits: Limits, capabilities: Capabilities) -> None:
        """Raise UnsupportedError unless it computes this model, whatever the other settings.

        Planning asks the other engines too, and adds those that agree to the remedy. So name none of them here.
        """
        families = capabilities.families
        if families is not None and model.family not in families:
            raise UnsupportedError(
                f"engine={self.name} does not take the {model.family} family; it takes {', '.join(families)}."
            )
        missing = model.features - (capabilities.features if families is None else families[model.family])
        if Feature.OPAQUE in missing:
            raise UnsupportedError(f"engine={self.name} does not take the {model.family} family: it is not described.")
        for feature in Feature:
            if feature in missing - {Feature.SLIDING_WINDOW}:
                raise UnsupportedError(
                    f"config.json: engine={self.name} does not build {model.family} models with {feature.value}."
                )
        if Feature.SLIDING_WINDOW in missing:
            self._check_window_is_idle(model.described().smallest_window, limits)

    def check(self, target: Target[Options]) -> None:
        """Raise an EnginesmithError for settings that the capabilities allow but this engine cannot build."""

    def check_threads(self, options: Options) -> None:
        if options.threads != "auto" and self.device(options) != "cpu":
            raise ConfigError(
                f"engine.threads is {options.threads}, but this engine computes on a GPU.", "Set it to auto."
            )

    def requirements(self, target: Target[Options]) -> CheckpointRequirements:
        return CheckpointRequirements(choices=(target.recipe.scheme, INT8) if target.recipe.method.search else ())

    def packaging(self, target: Target[Options]) -> Packaging:
        """Only for an engine that takes `quantize=auto`."""
        raise NotImplementedError

    def reads_importance(self, options: Options) -> bool:
        """Whether it rounds the weights itself, by how much each column matters on the calibration text."""
        return False

    def device(self, options: Options) -> str:
        """`cpu` or `cuda`."""
        return "cpu"

    def gpus(self, options: Options) -> int:
        """How many GPUs a run occupies."""
        return int(self.device(options) == "cuda")

    def footprint(self, target: Target[Options], size: float) -> Footprint:
        """`size` is that of its weights on disk."""
        return Footprint(weights=size)

    def toolchain(self, options: Options) -> dict[str, str]:
        """Versions for the cache keys and the manifest. Called on every run, so it must be quick."""
        return machine.versions(*self.libraries)

    def hardware(self, options: Options) -> machine.Hardware:
        return machine.hardware(self.device(options))

    def platform(self, options: Options) -> dict[str, str]:
        """All that decides whether two runs of one engine folder give the very same tokens."""
        return self.hardware(options).plain() | self.toolchain(options) | self.kernels(options)

    def kernels(self, options: Options) -> dict[str, str]:
        """Its choices among kernels of one precision, which add in different orders."""
        return {}

    def portable(self, options: Options) -> bool:
        """Whether the files that it builds are the same on all hardware."""
        return self.device(options) == "cpu"

    def other_ways(self, options: Options, model: Model) -> dict[str, dict[str, Any]]:
        """By name, run-time options that run parts of its files which `options` pass by. The gate tries them too."""
        return {}

    def own_format(self, options: Mapping[str, Any]) -> OwnFormat | None:
        """If it rounds the weights in its own way. `options` may be those of an approval, as below."""
        return None

    def precision_tags(self, options: Mapping[str, Any], platform: Mapping[str, str]) -> list[str]:
        """A word for each choice of precision that is not the default, besides `engine.dtype` and its own format.

        Builds whose words differ never share approved goldens. The arguments may come from an approval of any earlier
        release, so a key can be absent.
        """
        return []

    @abstractmethod
    def max_engine_kl(self, target: Target[Options]) -> float:
        """The gate's default for `engine.kl`: a few times what a sound build measures."""

    def commands(self, manifest: "Manifest") -> list[list[str]]:
        """To run in an exported folder, with its owner's tools. The first serves it."""
        return []

    def caveats(self, manifest: "Manifest") -> list[str]:
        """Each way in which those tools would not run it as it was judged, with the remedy."""
        return []

    def export(self, folder: Path, manifest: "Manifest") -> list[str]:
        """Add to an exported folder what only those tools read. Returns any further caveats."""
        return []

    def shell_setup(self, options: Options) -> list[str]:
        """Lines that a shell outside the project needs before `verify` and the `commands`."""
        return []

    def calibrate(self, job: "CalibrateJob") -> None:
        """Write a checkpoint in its own layout. Only for an engine whose `requirements` name one."""
        raise NotImplementedError

    @abstractmethod
    def build(self, job: "BuildJob[Options]") -> dict[str, Any]:
        """Write its files into `job.output`, and return `Manifest.details`."""

    @abstractmethod
    def open(self, job: "OpenJob[Options]") -> "Runner": ...

    def requantized(self, checkpoint: Path, folder: Path) -> "Requantized":
        """Read the weights back from its files. Only for an engine that has an `own_format`."""
        raise NotImplementedError

    def embedded_text(self, folder: Path) -> "AbstractContextManager[EmbeddedText | None] | None":
        """For an engine whose file holds a tokenizer for other programs. It yields None if this file has none."""
        return None

    def _check_window_is_idle(self, window: int | None, limits: Limits) -> None:
        """A window that no sequence outgrows changes nothing. The last token of one is never fed to the model."""
        if window and window < max(limits.max_input_len, limits.max_seq_len - 1):
            raise UnsupportedError(
                f"config.json: sliding_window={window}, which engine={self.name} ignores, is less than "
                f"engine.max_seq_len={limits.max_seq_len}.",
                f"Set engine.max_seq_len={window}, where it changes nothing.",
            )
