"""`checkpoint.json`: how a checkpoint was made. Every layout has one, beside its tokenizer."""

from dataclasses import field
from pathlib import Path
from typing import Any, Self

from pipeline.budget import Search
from pipeline.errors import ArtifactError, ConfigError
from pipeline.files import read_json, write_json
from pipeline.formats import Quantization, Scheme
from pipeline.models.decoder import Model
from pipeline.records import Record, optional
from pipeline.sources.origin import Origin

HEAD_FILE = "head.safetensors"
FOLDS_FILE = "folds.safetensors"
IMPORTANCE_FILE = "importance.safetensors"  # by module, the mean square of each column of its input


class StoredWeights(Record):
    """All that `calibrate` knows. Nothing here depends on the tokenizer, the end tokens or the model's name."""

    layout: str  # see `CheckpointRequirements.layout`
    recipe: Quantization
    model: Model
    model_config: dict[str, Any]  # for transformers, whatever the layout
    # In our layout:
    schemes: dict[str, Scheme] = field(default_factory=dict)  # by module; all others are floats
    transposed: tuple[str, ...] = ()  # modules whose weight is stored [in, out]
    ends: tuple[str, str] = ("", "")  # the modules of the embedding and the head
    notes: tuple[str, ...] = ()  # for people: what was left out, or could not be calibrated

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.parse(read_json(folder / "checkpoint.json"))
        except ConfigError as error:
            raise ArtifactError(
                f"{folder} was made by another release of Enginesmith, or is damaged.",
                "Run `dvc repro --force quantize`.",
            ) from error

    def write(self, folder: Path) -> None:
        write_json(folder / "checkpoint.json", self.plain())


class CheckpointInfo(StoredWeights):
    origin: Origin
    merged_adapters: tuple[Origin, ...]
    end_ids: tuple[int, ...]
    sampling: dict[str, float] = field(default_factory=dict)  # the makers' defaults
    licences: tuple[str, ...] = ()  # files of the checkpoint: the model's, and those of each merged adapter
    search: Search | None = optional()
