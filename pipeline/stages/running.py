"""Runs one stage, alone in its workspace, with library noise in a log file."""

import fcntl
import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.console import log, noise_to
from pipeline.files import read_json, remove
from pipeline.graph import OVERVIEW_STAGE, STAGES, Stage
from pipeline.stages.guards import guarded, run_by_dvc
from pipeline.stages.rollback import provisional
from pipeline.stages.sharing import take_from_another_target
from pipeline.workspace import LOGS, UNNAMED, WORK, Workspace

_DVC_LOCK = Path(".dvc/tmp/lock")


def run_stage(name: str, workspace: Workspace = UNNAMED, *, afresh: bool = False) -> None:
    # Importing torch and transformers makes millions of objects that live to the end; looking at them is wasted.
    gc.set_threshold(200_000, 20, 50)
    stage = (STAGES | {OVERVIEW_STAGE.name: OVERVIEW_STAGE})[name]
    with (
        _alone(),
        noise_to(LOGS / f"{workspace.stage(name)}.log"),
        provisional(name, workspace),
        guarded(name, workspace),
    ):
        if name == "gate":
            _module(stage).run(workspace)
        elif not stage.spec:
            _module(stage).run()
        elif afresh or not (run_by_dvc() and take_from_another_target(stage, workspace)):
            _run_with_spec(stage, read_json(workspace.spec(name)), workspace)
    if run_by_dvc():
        _wait_for_other_dvc_commands()
    gc.freeze()


def _run_with_spec(stage: Stage, plain: dict[str, Any], workspace: Workspace) -> None:
    """An older dvc.yaml knows nothing of the stages in `runs`, so their outputs are not left behind."""
    from pipeline import specs

    spec = getattr(specs, stage.spec or "").parse(plain)
    earlier = [other for other in STAGES.values() if other.name in spec.runs]
    try:
        for other in earlier:
            _run_with_spec(other, spec.runs[other.name], workspace)
            gc.collect()
        _module(stage).run(spec, workspace)
    finally:
        for path in (path for other in earlier for path in other.writes):
            remove(path)
            with suppress(OSError):
                path.parent.rmdir()


def _module(stage: Stage) -> Any:
    return importlib.import_module(f"pipeline.stages.{stage.name}")


@contextmanager
def _alone() -> Iterator[None]:
    """A stage outlives a `dvc` that is killed, and with it DVC's own lock. This one ends with the process."""
    lock = FileLock(WORK / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for a stage of an earlier run, which is still going.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _wait_for_other_dvc_commands() -> None:
    """DVC gives up its lock while a stage runs, and abandons the run if it cannot have it back within three seconds.

    `FileLock` will not do here: it empties and deletes the file, which is DVC's.
    """
    with suppress(OSError), _DVC_LOCK.open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
