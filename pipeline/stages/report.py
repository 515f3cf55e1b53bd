"""The verdict, and the page and summary for people."""

from pipeline.evaluation.goldens import INDEX
from pipeline.evaluation.verdict import judge
from pipeline.files import read_json, write_json, write_text
from pipeline.manifest import read_manifest
from pipeline.reporting.summary import summary
from pipeline.specs import ReportSpec
from pipeline.stages.workspace import ENGINE, QUALITY, REPORT, SPEED, SUMMARY, VERDICT, golden_folder, output, read_spec


def run() -> None:
    spec = read_spec("report", ReportSpec)
    quality, speed, golden = read_json(QUALITY), read_json(SPEED), golden_folder()
    verdict = judge(quality, speed, spec.thresholds)
    files = {"engine": ENGINE, "goldens": golden, "report": REPORT / "index.html"}
    with output(REPORT) as folder:
        text = summary(spec.name, read_manifest(ENGINE), read_json(golden / INDEX), quality, speed, files)
        write_text(folder / SUMMARY.name, text)
    write_json(VERDICT, verdict)
