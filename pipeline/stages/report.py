"""The verdict, and the page and summary for people."""

from pathlib import Path

from pipeline.console import working
from pipeline.errors import EnginesmithError
from pipeline.evaluation.verdict import judge
from pipeline.files import read_json, write_text
from pipeline.goldens.replay import Replay
from pipeline.manifest import read_manifest
from pipeline.reporting.page import Report, report_page
from pipeline.reporting.summary import summary
from pipeline.results import Check, Quality, Speed
from pipeline.sources.locations import locate
from pipeline.specs import ReportSpec
from pipeline.tasks.pairing import read_pairs
from pipeline.text.tokenizer import Tokenizer
from pipeline.verifying import verify_engine
from pipeline.workspace import (
    ENGINE,
    KL_PLOT,
    LAYER_PLOT,
    QUALITY,
    REFERENCE,
    REPORT,
    SPEED,
    SUMMARY,
    TASKS,
    TEXT_WARNINGS,
    VERDICT,
    Workspace,
    output,
)

PAGE = "index.html"


def run(spec: ReportSpec, workspace: Workspace) -> None:
    engine = workspace.path(ENGINE)
    manifest = read_manifest(engine).with_options(spec.run_time)
    quality = Quality.read(workspace.path(QUALITY))
    speed = Speed.read(workspace.path(SPEED))
    golden = workspace.golden_folder()
    approved, check = _replay_approved(engine, spec.approved_folder) if spec.approved_files else (None, None)
    tasks = read_pairs(workspace.path(TASKS))
    warnings = (*spec.warnings, *read_json(workspace.path(TEXT_WARNINGS)))
    report = Report(
        name=spec.name,
        target=spec.target,
        manifest=manifest,
        tokenizer=Tokenizer.read(engine),
        verdict=judge(quality, speed, spec.thresholds, check, warnings, tasks),
        quality=quality,
        speed=speed,
        kl_plot=read_json(workspace.path(KL_PLOT)),
        layer_plot=read_json(workspace.path(LAYER_PLOT)),
        golden=golden,
        reference_golden=workspace.path(REFERENCE) / "golden",
        approved=approved,
        tasks=tasks,
    )
    files = {"engine": engine, "goldens": golden, "report": workspace.path(REPORT) / PAGE}
    with output(workspace.path(REPORT)) as folder:
        write_text(folder / PAGE, report_page(report))
        write_text(folder / SUMMARY.name, summary(report, files))
    report.verdict.write(workspace.path(VERDICT))


def _replay_approved(engine: Path, folder: str) -> tuple[Replay | None, Check]:
    """Goldens that cannot be replayed fail the verdict and not the stage, so that new ones can be approved."""
    try:
        with working(f"Replaying {folder}"):
            replay = verify_engine(engine, locate(folder))
    except EnginesmithError as error:
        problem = error.problem.replace(str(locate(folder)), folder)
        reason = f"{folder} cannot be replayed: {problem} `enginesmith approve` replaces it"
        return None, Check(name="approved", passed=False, reason=reason)
    return replay, replay.check(folder)
