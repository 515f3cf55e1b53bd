"""`enginesmith stage NAME`: one stage, alone in its workspace, with library noise in a log file."""

import argparse
import fcntl
import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.console import log, noise_to
from pipeline.errors import InputError
from pipeline.stages.guards import guarded, run_by_dvc
from pipeline.stages.rollback import provisional
from pipeline.workspace import CONF, LOGS, WORK

STAGES = (
    "configure",
    "download",
    "adapters",
    "quantize",
    "reference",
    "build",
    "golden",
    "evaluate",
    "benchmark",
    "report",
    "gate",
)
_DVC_LOCK = Path(".dvc/tmp/lock")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=STAGES)


def run(arguments: argparse.Namespace) -> None:
    if not CONF.is_dir():
        raise InputError("There is no conf/ here.", "Run `dvc repro` in a project; `enginesmith init DIR` makes one.")
    # Importing torch and transformers makes millions of objects that live to the end; looking at them is wasted.
    gc.set_threshold(200_000, 20, 50)
    name = arguments.name
    with _alone(), noise_to(LOGS / f"{name}.log"), provisional(name), guarded(name):
        importlib.import_module(f"pipeline.stages.{name}").run()
    if run_by_dvc():
        _wait_for_other_dvc_commands()
    gc.freeze()


@contextmanager
def _alone() -> Iterator[None]:
    """A stage outlives a `dvc` that is killed, and with it DVC's own lock. This one ends with the process."""
    WORK.mkdir(parents=True, exist_ok=True)
    with (WORK / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for a stage of an earlier run, which is still going.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _wait_for_other_dvc_commands() -> None:
    """DVC gives up its lock while a stage runs, and abandons the run if it cannot have it back within three seconds."""
    with suppress(OSError), _DVC_LOCK.open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
