"""`--target`, for every command that takes a project's build."""

import argparse
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.experiments.lockfile import declared_targets
from pipeline.workspace import ENGINE, UNNAMED, Workspace

API_KEY_VARIABLE = "ENGINESMITH_API_KEY"


def add_target_argument(parser: Any) -> None:
    parser.add_argument("--target", metavar="NAME", help="a named target of this project, in place of the unnamed one")


def add_engine_arguments(parser: Any) -> None:
    """`parser` should be a mutually exclusive group."""
    parser.add_argument("--engine_dir", "--engine-dir", type=Path, help=f"an engine or an export (default: {ENGINE})")
    add_target_argument(parser)


def chosen_workspace(name: str | None) -> Workspace:
    targets = {workspace.name: workspace for workspace in declared_targets()}
    if found := targets.get(UNNAMED.name if name is None else name):
        return found
    problem = (
        "This project has switched its unnamed target off." if name is None else f"There is no target {name!r} here."
    )
    raise InputError(problem, f"Give --target with one of: {', '.join(targets)}.")


def chosen_engine(arguments: argparse.Namespace) -> Path:
    return arguments.engine_dir or chosen_workspace(arguments.target).path(ENGINE)
