"""Opens an engine folder, wherever it is."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.engines.jobs import LORA, OpenJob
from pipeline.engines.registry import engine, parse_options
from pipeline.errors import UnsupportedError
from pipeline.manifest import Manifest, check_files, read_manifest
from pipeline.runtime.runner import Runner
from pipeline.workspace import configured_run_time


def running_manifest(folder: Path, run_time: Mapping[str, Any] | None = None) -> Manifest:
    """With the options for run time. By default those are its project's, if the folder is in one."""
    return read_manifest(folder).with_options(configured_run_time(folder) if run_time is None else run_time)


def open_engine(
    folder: Path,
    lora_dirs: Sequence[Path] = (),
    *,
    verify: bool = True,
    run_time: Mapping[str, Any] | None = None,
    threads: int | None = None,
) -> Runner:
    """Check the folder against its manifest and load it. `lora_dirs`, `run_time` and `threads` replace its own."""
    manifest = running_manifest(folder, run_time).with_options({"threads": threads} if threads else {})
    if verify:
        check_files(folder, manifest)
    declared = engine(manifest.engine)
    options = parse_options(manifest.options)
    if missing := declared.missing(options):
        raise UnsupportedError(f"{folder} needs {manifest.engine}, but: {missing[0].problem}", missing[0].remedy)
    declared.check_threads(options)
    if lora_dirs and not manifest.adapters:
        raise UnsupportedError(
            f"{folder} was built without run-time LoRA.", "Rebuild with lora.sources=[<adapter>] lora.mode=runtime."
        )
    own = tuple(folder / LORA / str(uid) for uid in range(len(manifest.adapters)))
    return declared.open(OpenJob(folder=folder, manifest=manifest, options=options, adapters=tuple(lora_dirs) or own))
