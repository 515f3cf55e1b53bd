"""Opens an engine folder, wherever it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from pipeline.checkpoints.info import FOLDS_FILE
from pipeline.engines.base import Options
from pipeline.engines.registry import engine, engine_module, parse_options
from pipeline.errors import UnsupportedError
from pipeline.manifest import Manifest, check_files, read_manifest
from pipeline.models.decoder import Model
from pipeline.models.lora import Adapter, read_adapter
from pipeline.runtime.runner import Runner

LORA = "lora"


@dataclass(frozen=True, kw_only=True)
class OpenJob(Generic[Options]):
    """The argument of an engine's `runner.open_runner`."""

    folder: Path  # read-only
    manifest: Manifest
    options: Options
    adapters: tuple[Path, ...]  # PEFT folders in uid order: the engine's own, or the caller's in their place


def open_engine(folder: Path, lora_dirs: Sequence[Path] = (), *, verify: bool = True) -> Runner:
    """Check the folder against its manifest and load it. `lora_dirs` replace the adapters that it was built with."""
    manifest = read_manifest(folder)
    if verify:
        check_files(folder, manifest)
    options = parse_options(manifest.options)
    if lacks := engine(manifest.engine).missing(options):
        raise UnsupportedError(f"{folder} needs {manifest.engine}, but: {lacks[0].problem}", lacks[0].remedy)
    if lora_dirs and not manifest.adapters:
        raise UnsupportedError(
            f"{folder} was built without run-time LoRA.", "Rebuild with lora.sources=[<adapter>] lora.mode=runtime."
        )
    own = tuple(folder / LORA / str(uid) for uid in range(len(manifest.adapters)))
    job = OpenJob(folder=folder, manifest=manifest, options=options, adapters=tuple(lora_dirs) or own)
    return engine_module(manifest.engine, "runner").open_runner(job)


def load_adapters(engine_folder: Path, model: Model, folders: Sequence[Path]) -> list[Adapter]:
    """Read PEFT folders, rescaled for the smoothing that this engine's norms hold."""
    return [read_adapter(folder, model, engine_folder / LORA / FOLDS_FILE) for folder in folders]
