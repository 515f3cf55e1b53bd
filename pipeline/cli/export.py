"""`enginesmith export DIR`: a folder to deploy, which runs and verifies without the project."""

import argparse
from pathlib import Path

from pipeline.errors import ArtifactError, InputError
from pipeline.files import read_json, staged
from pipeline.reporting.release import Release, serve_command, write_release
from pipeline.stages.finished import finished_build
from pipeline.stages.workspace import ENGINE, QUALITY, REPORT, SPEED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--force", action="store_true", help="export a build whose verdict is failed")


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{arguments.folder} exists and is not an empty folder.", "Name another, or remove it.")
    build = finished_build()
    if not build.verdict["passed"] and not arguments.force:
        reasons = "".join(f"\n  - {reason}" for reason in build.verdict["reasons"])
        raise ArtifactError(
            f"This build failed its verdict:{reasons}", "Mend it and run `dvc repro`, or export it anyway with --force."
        )
    release = Release(
        engine=ENGINE,
        manifest=build.manifest,
        golden=build.golden,
        approval=build.approval,
        report=REPORT,
        metrics={"quality": read_json(QUALITY), "speed": read_json(SPEED), "verdict": build.verdict},
    )
    with staged(folder, folder.with_name(f".{folder.name}.partial")) as scratch:
        write_release(release, scratch)
    print(f"Exported to {arguments.folder}. In that folder:")
    print(f"  enginesmith verify --engine_dir .\n  {serve_command(build.manifest)}")
