"""`enginesmith stage NAME`: what each command of dvc.yaml runs."""

import argparse

from pipeline.errors import InputError
from pipeline.graph import OVERVIEW_STAGE, STAGES
from pipeline.stages import warm
from pipeline.workspace import CHECKPOINT, CONF, TARGETS, Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=[*STAGES, OVERVIEW_STAGE.name])
    parser.add_argument("--target")


def run(arguments: argparse.Namespace) -> int | None:
    if not CONF.is_dir():
        raise InputError("There is no conf/ here.", "Run `dvc repro` in a project; `enginesmith init DIR` makes one.")
    if arguments.name in STAGES and STAGES[arguments.name].warm and warm.available():
        return warm.run(["stage", arguments.name, *(["--target", arguments.target] if arguments.target else [])])
    first_run = arguments.name == "configure" and not any(path.exists() for path in (CHECKPOINT, TARGETS))
    if (first_run or arguments.name == "download") and warm.available():
        warm.start()  # the stages after it will all run, and the imports can pass while it waits for the network
    from pipeline.stages.running import run_stage

    run_stage(arguments.name, Workspace(arguments.target))
    return None
