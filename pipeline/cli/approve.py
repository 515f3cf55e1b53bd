"""`enginesmith approve`: keep this build's goldens in Git, as the answers that later builds must give."""

import argparse
from pathlib import Path

from pipeline.errors import ArtifactError
from pipeline.evaluation.approval import write_approved
from pipeline.files import staged
from pipeline.specs import ReportSpec
from pipeline.stages.finished import finished_build
from pipeline.stages.workspace import WORK, read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="approve a build that failed a check of its quality")


def run(arguments: argparse.Namespace) -> None:
    build = finished_build()
    # Differing from the goldens that are about to be replaced is the usual reason to approve.
    failed = [check for check in build.verdict["checks"] if not check["passed"] and check["name"] != "approved"]
    if failed and not arguments.force:
        reasons = "".join(f"\n  - {check['reason']}" for check in failed)
        raise ArtifactError(f"This build failed its verdict:{reasons}", "Mend it, or approve it anyway with --force.")
    folder = Path(read_spec("report", ReportSpec).approved_folder)
    verb = "Replaced" if folder.exists() else "Wrote"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder, WORK / "approved") as scratch:
        write_approved(build.golden, build.approval, scratch)
    print(f"{verb} {folder}. From now on `dvc repro` and `enginesmith verify` hold this target to it.")
    print(f"Commit it with: git add {folder.parts[0]}")
