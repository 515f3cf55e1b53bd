"""All targets side by side."""

from pipeline.console import log
from pipeline.experiments.runs import present_runs
from pipeline.files import write_text
from pipeline.reporting.overview import overview_page, overview_text
from pipeline.workspace import OVERVIEW


def run() -> None:
    runs = present_runs()
    write_text(OVERVIEW, overview_page(runs))
    log.info("\n%s\nSide by side: %s\n", overview_text(runs), OVERVIEW)
