"""Opens an engine folder, wherever it is."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.engines.jobs import LORA, OpenJob
from pipeline.engines.options import EngineOptions
from pipeline.engines.registry import engine, parse_options
from pipeline.errors import UnsupportedError
from pipeline.manifest import check_files, read_manifest
from pipeline.runtime.runner import Runner


def open_engine(
    folder: Path,
    lora_dirs: Sequence[Path] = (),
    *,
    verify: bool = True,
    threads: int | None = None,
    options: EngineOptions | None = None,
) -> Runner:
    """Check the folder against its manifest and load it. `lora_dirs`, `threads` and `options` replace its own."""
    manifest = read_manifest(folder)
    if verify:
        check_files(folder, manifest)
    declared = engine(manifest.engine)
    options = options or parse_options(manifest.options)
    if threads:
        options = replace(options, threads=threads)
    if missing := declared.missing(options):
        raise UnsupportedError(f"{folder} needs {manifest.engine}, but: {missing[0].problem}", missing[0].remedy)
    declared.check_threads(options)
    if lora_dirs and not manifest.adapters:
        raise UnsupportedError(
            f"{folder} was built without run-time LoRA.", "Rebuild with lora.sources=[<adapter>] lora.mode=runtime."
        )
    own = tuple(folder / LORA / str(uid) for uid in range(len(manifest.adapters)))
    return declared.open(OpenJob(folder=folder, manifest=manifest, options=options, adapters=tuple(lora_dirs) or own))
