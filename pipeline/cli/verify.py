"""`enginesmith verify`: replay goldens against an engine, and fail on a difference."""

import argparse
import math
from pathlib import Path

from pipeline.console import log
from pipeline.errors import ArtifactError, InputError
from pipeline.experiments.lockfile import LOCK, read_workspace, unfinished_stage
from pipeline.files import write_text
from pipeline.goldens.approval import GOLDENS
from pipeline.goldens.replay import TOLERANCE
from pipeline.manifest import read_manifest
from pipeline.publishing import finish_replacing
from pipeline.reporting.checksums import EXPORTED_VERDICT, check_checksums, is_export
from pipeline.reporting.differences import describe, junit, rule
from pipeline.results import Verdict
from pipeline.specs import ReportSpec
from pipeline.stages.finished import checked_outputs
from pipeline.text.tokenizer import Tokenizer
from pipeline.verifying import verify_engine
from pipeline.workspace import ENGINE, SPECS, configured_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "goldens",
        nargs="?",
        type=Path,
        help="a folder of goldens, or of bare inputId-* and outputId-* arrays "
        "(default: those of an exported engine, or those approved for this project's target)",
    )
    parser.add_argument("--engine_dir", type=Path, default=ENGINE, help="an engine or an export (default: %(default)s)")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write the result as JUnit XML")
    parser.add_argument("--exact", action="store_true", help="demand equal tokens on any platform")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=TOLERANCE,
        help="the largest near-tie, in logits, on another or an unknown platform (default: %(default)s)",
    )
    parser.add_argument("--pad_id", type=int, help="bare arrays: the id that fills them (default: the end id)")
    parser.add_argument("--max_new_tokens", type=int, help="bare arrays: their limit (default: the longest answer)")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.engine_dir
    if not 0 <= arguments.tolerance < math.inf:
        raise InputError(f"--tolerance is {arguments.tolerance}.", "Give a number of logits, 0 or more.")
    if arguments.max_new_tokens is not None and arguments.max_new_tokens < 1:
        raise InputError(f"--max_new_tokens is {arguments.max_new_tokens}.", "Give 1 or more.")
    if not arguments.goldens and folder.resolve() == ENGINE.resolve() and Path(LOCK).exists():
        _check_workspace()
    manifest = read_manifest(folder)
    if is_export(folder):
        check_checksums(folder, manifest)
        if not Verdict.read(folder / EXPORTED_VERDICT).passed:
            log.warning("This build failed its verdict, and was exported with --force.")
    goldens = arguments.goldens or _default_goldens(folder)
    replay = verify_engine(
        folder,
        goldens,
        exact=arguments.exact,
        tolerance=arguments.tolerance,
        fill=arguments.pad_id,
        max_new_tokens=arguments.max_new_tokens,
        threads=configured_threads(folder),
    )
    tokenizer = Tokenizer.read(folder)
    print(rule(replay))
    for outcome in replay.outcomes:
        if outcome.status != "equal":
            print(f"\n{describe(outcome, tokenizer)}")
    print(f"\n{'Passed' if replay.passed else 'FAILED'}: {folder} against {goldens}: {replay.tally}.")
    if arguments.junit:
        write_text(arguments.junit, junit(replay, tokenizer))
    return 0 if replay.passed else 1


def _check_workspace() -> None:
    """The specs choose the approved goldens, so the engine must be the one that they describe."""
    checked_outputs()
    if stage := unfinished_stage(read_workspace, "build"):
        raise ArtifactError(f"The last run did not finish: {stage} is out of date.", "Run `dvc repro`.")
    if stage := unfinished_stage(read_workspace):
        log.warning("This engine has no verdict of its own yet: %s is out of date.", stage)


def _default_goldens(engine: Path) -> Path:
    if (engine / GOLDENS).is_dir():
        return engine / GOLDENS
    if not (SPECS / "report.json").exists():
        raise InputError(f"{engine} has no goldens of its own.", "Name a folder: enginesmith verify GOLDENS")
    folder = Path(ReportSpec.read("report").approved_folder)
    finish_replacing(folder)
    if not folder.is_dir():
        raise InputError(f"This target has no approved goldens in {folder}.", "Run `enginesmith approve` first.")
    return folder
