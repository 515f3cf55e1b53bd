"""What a calibration is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.checkpoints.info import StoredWeights
from pipeline.formats import CheckpointRequirements, Quantization
from pipeline.models.family import describe
from pipeline.models.stored import stored_config
from pipeline.sources.identity import network_config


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

    def stored(self) -> StoredWeights:
        config = network_config(stored_config(self.model))
        return StoredWeights(
            layout=self.requirements.layout, recipe=self.recipe, model=describe(config), model_config=config
        )
