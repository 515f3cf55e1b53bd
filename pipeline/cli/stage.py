"""`enginesmith stage NAME`: what each command of dvc.yaml runs."""

import argparse

from pipeline.errors import InputError
from pipeline.graph import STAGES
from pipeline.stages import warm
from pipeline.workspace import CONF


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=STAGES)


def run(arguments: argparse.Namespace) -> int | None:
    if not CONF.is_dir():
        raise InputError("There is no conf/ here.", "Run `dvc repro` in a project; `enginesmith init DIR` makes one.")
    if STAGES[arguments.name].warm and warm.available():
        return warm.run(["stage", arguments.name])
    if arguments.name == "download" and warm.available():
        warm.start()  # the stages after it will all run, and the imports can pass while it waits for the network
    from pipeline.stages.running import run_stage

    run_stage(arguments.name)
    return None
