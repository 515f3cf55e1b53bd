"""The verdict, and the page and summary for people."""

from pipeline import workspace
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
from pipeline.workspace import ENGINE, KL_PLOT, LAYER_PLOT, QUALITY, REFERENCE, REPORT, SPEED, SUMMARY, TASKS, VERDICT

PAGE = "index.html"


def run(spec: ReportSpec) -> None:
    manifest = read_manifest(ENGINE).with_options(spec.run_time)
    quality = Quality.read(QUALITY)
    speed = Speed.read(SPEED)
    golden = workspace.golden_folder()
    approved, check = _replay_approved(spec.approved_folder) if spec.approved_files else (None, None)
    tasks = read_pairs(TASKS)
    report = Report(
        name=spec.name,
        manifest=manifest,
        tokenizer=Tokenizer.read(ENGINE),
        verdict=judge(quality, speed, spec.thresholds, check, spec.warnings, tasks),
        quality=quality,
        speed=speed,
        kl_plot=read_json(KL_PLOT),
        layer_plot=read_json(LAYER_PLOT),
        golden=golden,
        reference_golden=REFERENCE / "golden",
        approved=approved,
        tasks=tasks,
    )
    files = {"engine": ENGINE, "goldens": golden, "report": REPORT / PAGE}
    with workspace.output(REPORT) as folder:
        write_text(folder / PAGE, report_page(report))
        write_text(folder / SUMMARY.name, summary(report, files))
    report.verdict.write(VERDICT)


def _replay_approved(folder: str) -> tuple[Replay | None, Check]:
    """Goldens that cannot be replayed fail the verdict and not the stage, so that new ones can be approved."""
    try:
        with working(f"Replaying {folder}"):
            replay = verify_engine(ENGINE, locate(folder))
    except EnginesmithError as error:
        problem = error.problem.replace(str(locate(folder)), folder)
        reason = f"{folder} cannot be replayed: {problem} `enginesmith approve` replaces it"
        return None, Check(name="approved", passed=False, reason=reason)
    return replay, replay.check(folder)
