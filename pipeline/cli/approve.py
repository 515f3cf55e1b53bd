"""`enginesmith approve`: keep this build's goldens in Git, as the answers that later builds must give."""

import argparse

from pipeline.cli.choosing import add_target_argument, chosen_workspace
from pipeline.console import log
from pipeline.errors import ArtifactError
from pipeline.goldens.approval import write_approved
from pipeline.graph import DISPOSABLE
from pipeline.planning.overlaps import refuse_destination_in_outputs
from pipeline.publishing import replacing
from pipeline.stages.finished import changes_since, finished_build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="approve a build that failed a check of its quality")
    add_target_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    build = finished_build(chosen_workspace(arguments.target))
    # Differing from the goldens that are about to be replaced is the usual reason to approve.
    failed = [check for check in build.verdict.checks if not check.passed and check.name != "approved"]
    if failed and not arguments.force:
        reasons = "".join(f"\n  - {check.reason}" for check in failed)
        raise ArtifactError(f"This build failed its verdict:{reasons}", "Mend it, or approve it anyway with --force.")
    folder = build.approved_folder
    refuse_destination_in_outputs(folder, DISPOSABLE)
    if changes := changes_since(build):
        log.warning("This build is older than its inputs: %s.", changes[0])
    verb = "Replaced" if folder.exists() else "Wrote"
    with replacing(folder) as scratch:
        write_approved(build.golden, build.approval, scratch)
        build.confirm()
    print(f"{verb} {folder}. From now on `dvc repro` and `enginesmith verify` hold this target to it.")
    print(f"Commit it with: git add {folder.parts[0]}")
