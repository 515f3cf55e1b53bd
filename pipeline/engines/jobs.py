"""What an engine is given, to build its files and to open them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from pipeline.checkpoints.info import FOLDS_FILE, CheckpointInfo
from pipeline.engines.options import Options
from pipeline.limits import Limits
from pipeline.manifest import Manifest
from pipeline.models.decoder import Model
from pipeline.models.lora import Adapter, read_adapter
from pipeline.text.tokenizer import Tokenizer

LORA = "lora"


@dataclass(frozen=True, kw_only=True)
class BuildJob(Generic[Options]):
    checkpoint: Path  # read-only
    info: CheckpointInfo
    options: Options
    limits: Limits
    tokenizer: Tokenizer
    adapters: tuple[Path, ...]  # run-time adapters, already copied into `output`
    output: Path


@dataclass(frozen=True, kw_only=True)
class OpenJob(Generic[Options]):
    folder: Path  # read-only
    manifest: Manifest
    options: Options
    adapters: tuple[Path, ...]  # PEFT folders in uid order: the engine's own, or the caller's in their place


def load_adapters(engine_folder: Path, model: Model, folders: Sequence[Path]) -> list[Adapter]:
    """Read PEFT folders, rescaled for the smoothing that this engine's norms hold."""
    return [read_adapter(folder, model, engine_folder / LORA / FOLDS_FILE) for folder in folders]
