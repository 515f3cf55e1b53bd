"""All targets side by side."""

from pipeline.console import log
from pipeline.experiments.runs import write_overview
from pipeline.reporting.overview import overview_text
from pipeline.workspace import OVERVIEW


def run() -> None:
    log.info("\n%s\nSide by side: %s\n", overview_text(write_overview()), OVERVIEW)
