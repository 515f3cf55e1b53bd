"""`enginesmith stage NAME`: what each command of dvc.yaml runs."""

import argparse

from pipeline.errors import InputError
from pipeline.graph import OVERVIEW_STAGE, STAGES
from pipeline.stages import warm
from pipeline.workspace import CHECKPOINT, CONF, TARGETS, Workspace

# DVC does not tell a stage that it was forced to run.
_FORCING = {"-f", "-sf", "-fs", "--force", "--force-downstream", "--no-run-cache"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=[*STAGES, OVERVIEW_STAGE.name])
    parser.add_argument("--target")
    parser.add_argument("--afresh", action="store_true", help="take nothing from another target")


def run(arguments: argparse.Namespace) -> int | None:
    if not CONF.is_dir():
        raise InputError("There is no conf/ here.", "Run `dvc repro` in a project; `enginesmith init DIR` makes one.")
    dvc = warm.running_dvc()
    afresh = arguments.afresh or bool(dvc and _FORCING.intersection(dvc.cmdline()))
    if arguments.name in STAGES and STAGES[arguments.name].warm and warm.available():
        target = ["--target", arguments.target] if arguments.target else []
        return warm.run(["stage", arguments.name, *target, *(["--afresh"] if afresh else [])])
    first_run = arguments.name == "configure" and not any(path.exists() for path in (CHECKPOINT, TARGETS))
    if (first_run or arguments.name == "download") and warm.available():
        warm.start()  # the stages after it will all run, and the imports can pass while it waits for the network
    from pipeline.stages.running import run_stage

    run_stage(arguments.name, Workspace(arguments.target), afresh=afresh)
    return None
