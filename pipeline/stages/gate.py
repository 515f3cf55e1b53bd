"""Ends the run with its summary, and fails it on a bad verdict."""

import os

from pipeline.console import log
from pipeline.errors import ArtifactError
from pipeline.experiments.lockfile import declared_targets
from pipeline.files import read_json
from pipeline.workspace import REPORT, SUMMARY, UNNAMED, VERDICT, Workspace


def run(workspace: Workspace) -> None:
    if declared_targets() != [UNNAMED]:
        from pipeline.experiments.runs import write_overview  # slow to import, and most projects have one target

        write_overview()
    verdict = read_json(workspace.path(VERDICT))
    log.info("\n%s", workspace.path(SUMMARY).read_text("utf-8").rstrip())
    if verdict["passed"]:
        log.info("  verdict passed%s\n", "" if verdict["fidelity_measured"] else "; fidelity was not measured")
        return
    subject = f"The verdict of {workspace.target}" if workspace.target else "The verdict"
    problem = f"{subject} is FAILED:" + "".join(f"\n  - {reason}" for reason in verdict["reasons"])
    # DVC records no experiment after a failed stage, and a sweep wants its bad points too.
    if "DVC_EXP_NAME" in os.environ:
        log.warning("%s", problem)
        return
    page = workspace.path(REPORT) / "index.html"
    raise ArtifactError(problem, f"See {page}. The thresholds are under `gate` in conf/config.yaml.")
