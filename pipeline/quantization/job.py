"""What a calibration is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.checkpoints.info import StoredWeights
from pipeline.formats import CheckpointRequirements, Quantization
from pipeline.models.family import describe
from pipeline.models.stored import stored_config
from pipeline.sources.identity import network_config

_HELD_OUT_SHARE = 8  # one window in so many
_MOST_HELD_OUT = 8192  # tokens


@dataclass(frozen=True, kw_only=True)
class CalibrateJob:
    """The argument of `calibrate`, here or in an engine that has a layout of its own."""

    model: Path  # read-only
    output: Path
    recipe: Quantization  # without the head
    windows: Sequence[Sequence[int]] = ()  # calibration token rows, if the recipe is calibrated
    merged_adapters: Sequence[Path] = ()
    requirements: CheckpointRequirements = field(default_factory=CheckpointRequirements)
    dtype: str = "float32"  # to load and export it in; `auto` keeps each tensor as it is
    device: str = "cpu"
    trust_remote_code: bool = False
    progress: Path | None = None  # for this very job: where a run that was killed has left its finished layers

    @property
    def held_out(self) -> Sequence[Sequence[int]]:
        """The windows on which a search compares its candidates. They are spread over the text."""
        if not self.recipe.method.search:
            return ()
        count = min(len(self.windows) // _HELD_OUT_SHARE, _MOST_HELD_OUT // len(self.windows[0]))
        return self.windows[:: len(self.windows) // max(1, count)][: max(1, count)]

    @property
    def fitted(self) -> Sequence[Sequence[int]]:
        """The others, unless there are none."""
        held_out = self.held_out
        return [window for window in self.windows if window not in held_out] or self.windows

    def stored(self) -> StoredWeights:
        config = network_config(stored_config(self.model))
        return StoredWeights(
            layout=self.requirements.layout, recipe=self.recipe, model=describe(config), model_config=config
        )
