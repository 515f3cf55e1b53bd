"""`checkpoint.json`: how a checkpoint was made. Every layout has one, beside its tokenizer."""

from pathlib import Path
from typing import Any, Self

from pipeline.config import Recipe, Record
from pipeline.files import read_json, write_json
from pipeline.manifest import Origin

HEAD_FILE = "head.safetensors"
FOLDS_FILE = "folds.safetensors"


class CheckpointInfo(Record):
    layout: str  # see `Needs.layout`
    recipe: Recipe
    origin: Origin
    merged_adapters: tuple[Origin, ...]
    model_config: dict[str, Any]  # in transformers' terms, whatever the layout
    end_ids: tuple[int, ...]
    dtype: str  # of the source weights
    transposed: tuple[str, ...] = ()  # modules whose weight is stored [in, out]

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.parse(read_json(folder / "checkpoint.json"))

    def write(self, folder: Path) -> None:
        write_json(folder / "checkpoint.json", self.plain())
