"""`enginesmith export DIR`: a folder to deploy, which runs and verifies without the project."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pipeline.cli.choosing import add_target_argument, chosen_workspace
from pipeline.engines.registry import engine, parse_options
from pipeline.errors import ArtifactError, InputError
from pipeline.graph import DISPOSABLE
from pipeline.manifest import MANIFEST
from pipeline.planning.overlaps import refuse_destination_in_outputs
from pipeline.publishing import filling
from pipeline.reporting.release import Release, commands, write_release
from pipeline.results import Quality, Speed
from pipeline.stages.finished import Build, changes_since, finished_build, has_tasks
from pipeline.workspace import ENGINE, QUALITY, REPORT, SPECS, SPEED, TASKS

_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--force", action="store_true", help="export a build whose verdict is failed")
    add_target_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    refuse_destination_in_outputs(folder, (*DISPOSABLE, SPECS))
    workspace = chosen_workspace(arguments.target)
    build = finished_build(workspace)
    _check_fit_to_ship(build, force=arguments.force)
    release = Release(
        engine=workspace.path(ENGINE),
        manifest=build.manifest,
        golden=build.golden,
        approval=build.approval,
        report=workspace.path(REPORT),
        quality=Quality.read(workspace.path(QUALITY)),
        speed=Speed.read(workspace.path(SPEED)),
        verdict=build.verdict,
        tasks=workspace.path(TASKS) if has_tasks(workspace) else None,
    )
    occupied = InputError(f"{folder} exists and is not an empty folder.", "Name another, or remove it.")
    with filling(folder, lambda _: occupied, last=MANIFEST) as scratch:
        try:
            caveats = write_release(release, scratch)
        finally:
            build.confirm()
    print(f"Exported to {folder}. In that folder:")
    setup = engine(build.manifest.engine).shell_setup(parse_options(build.manifest.options))
    own = ("enginesmith verify --engine_dir .", "enginesmith serve --engine_dir .")
    for command in (*setup, *own, *commands(build.manifest)):
        print(f"  {command}")
    for caveat in caveats:
        print(f"Note: {caveat}")


def _check_fit_to_ship(build: Build, *, force: bool) -> None:
    if changes := changes_since(build):
        more = [f"and {len(changes) - _SHOWN} more"] if len(changes) > _SHOWN else []
        raise ArtifactError(
            f"This build is older than its inputs:{_listed(changes[:_SHOWN] + more)}",
            "Run `dvc repro` and export again. To ship this build as it is, undo those changes.",
        )
    if not build.verdict.passed and not force:
        raise ArtifactError(
            f"This build failed its verdict:{_listed(build.verdict.reasons)}",
            "Mend it, or approve its answers, and then run `dvc repro`. Or export it anyway with --force.",
        )


def _listed(lines: Sequence[str]) -> str:
    return "".join(f"\n  - {line}" for line in lines)
