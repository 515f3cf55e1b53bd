"""`enginesmith verify`: replay goldens against an engine or a server, and fail on a difference."""

import argparse
import math
from pathlib import Path

from pipeline.cli import verify_url
from pipeline.cli.choosing import add_engine_arguments, chosen_engine
from pipeline.console import log
from pipeline.engines.opening import open_engine
from pipeline.errors import ArtifactError, InputError
from pipeline.evaluation.tasks import task_check
from pipeline.experiments.lockfile import LOCK, declared_targets, read_workspace, unfinished_stage
from pipeline.files import write_text
from pipeline.goldens.approval import GOLDENS
from pipeline.goldens.replay import TOLERANCE
from pipeline.manifest import read_manifest
from pipeline.publishing import finish_replacing
from pipeline.reporting.checksums import EXPORTED_TASKS, EXPORTED_VERDICT, check_checksums, is_export
from pipeline.reporting.differences import describe, junit, rule
from pipeline.reporting.rendering import one_line
from pipeline.reporting.task_results import task_suites
from pipeline.results import Check, Verdict
from pipeline.specs import ReportSpec
from pipeline.stages.finished import checked_outputs
from pipeline.tasks.answers import Answers, read_answers
from pipeline.tasks.layout import ENGINE_ANSWERS, ORIGINAL_ANSWERS
from pipeline.tasks.pairing import Pairs, pair_up
from pipeline.tasks.suite import answer_suite
from pipeline.text.tokenizer import Tokenizer
from pipeline.verifying import verify_engine
from pipeline.workspace import ENGINE, UNNAMED, Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "goldens",
        nargs="?",
        type=Path,
        help="a folder of goldens, or of bare inputId-* and outputId-* arrays "
        "(default: those of an exported engine, or those approved for this project's target)",
    )
    add_engine_arguments(parser.add_mutually_exclusive_group())
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write the result as JUnit XML")
    parser.add_argument("--no_tasks", action="store_true", help="leave out the tasks of an export")
    parser.add_argument("--exact", action="store_true", help="demand equal tokens on any platform")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=TOLERANCE,
        help="the largest near-tie, in logits, on another or an unknown platform (default: %(default)s)",
    )
    parser.add_argument("--pad_id", type=int, help="bare arrays: the id that fills them (default: the end id)")
    parser.add_argument("--max_new_tokens", type=int, help="bare arrays: their limit (default: the longest answer)")
    verify_url.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = chosen_engine(arguments)
    if not 0 <= arguments.tolerance < math.inf:
        raise InputError(f"--tolerance is {arguments.tolerance}.", "Give a number of logits, 0 or more.")
    if arguments.max_new_tokens is not None and arguments.max_new_tokens < 1:
        raise InputError(f"--max_new_tokens is {arguments.max_new_tokens}.", "Give 1 or more.")
    workspace = next((one for one in declared_targets() if one.path(ENGINE).resolve() == folder.resolve()), None)
    if workspace and not arguments.goldens and Path(LOCK).exists():
        _check_workspace(workspace)
    manifest = read_manifest(folder)
    if is_export(folder):
        check_checksums(folder, manifest)
        if not Verdict.read(folder / EXPORTED_VERDICT).passed:
            log.warning("This build failed its verdict, and was exported with --force.")
    goldens = arguments.goldens or _default_goldens(folder, workspace or UNNAMED)
    remote = verify_url.connect(arguments, folder, manifest)
    if remote:
        replay = remote.replay(goldens)
    else:
        bare = {"fill": arguments.pad_id, "max_new_tokens": arguments.max_new_tokens}
        replay = verify_engine(folder, goldens, exact=arguments.exact, tolerance=arguments.tolerance, **bare)
        print(rule(replay))
    tokenizer = Tokenizer.read(folder)
    for outcome in replay.outcomes:
        if outcome.status != "equal":
            print(f"\n{describe(outcome, tokenizer)}")
    print(f"\n{'Passed' if replay.passed else 'FAILED'}: {arguments.url or folder} against {goldens}: {replay.tally}.")
    tasks: dict[str, Pairs] = {}
    if is_export(folder) and (folder / EXPORTED_TASKS).is_dir() and not arguments.no_tasks:
        reference = _reference_answers(folder / EXPORTED_TASKS)
        tasks = remote.run_tasks(reference) if remote else _run_tasks(folder, tokenizer, reference)
    checks = _check_tasks(folder, tasks) if tasks else {}
    if arguments.junit:
        write_text(arguments.junit, junit(replay, tokenizer, task_suites(tasks, checks)))
    return 0 if replay.passed and all(check.passed for check in checks.values()) else 1


def _reference_answers(folder: Path) -> Answers:
    """The original's, or the engine's own at its build if it had no reference."""
    return read_answers(folder / ORIGINAL_ANSWERS) or read_answers(folder / ENGINE_ANSWERS)


def _run_tasks(export: Path, tokenizer: Tokenizer, reference: Answers) -> dict[str, Pairs]:
    with open_engine(export, verify=False) as runner:
        return pair_up(reference, answer_suite(export / EXPORTED_TASKS, runner, tokenizer))


def _check_tasks(export: Path, tasks: dict[str, Pairs]) -> dict[str, Check]:
    limit = Verdict.read(export / EXPORTED_VERDICT).max_task_drop
    checks = {name: task_check(name, pairs, 1.0 if limit is None else limit) for name, pairs in tasks.items()}
    for check in checks.values():
        print(f"{'Passed' if check.passed else 'FAILED'}: {one_line(check.reason)}.")
    return checks


def _check_workspace(workspace: Workspace) -> None:
    """The specs choose the approved goldens, so the engine must be the one that they describe."""
    checked_outputs(workspace)
    if stage := unfinished_stage(read_workspace, workspace.stage("build")):
        raise ArtifactError(f"The last run did not finish: {stage} is out of date.", "Run `dvc repro`.")
    if stage := unfinished_stage(read_workspace, workspace.stage("report")):
        log.warning("This engine has no verdict of its own yet: %s is out of date.", stage)


def _default_goldens(engine: Path, workspace: Workspace) -> Path:
    if (engine / GOLDENS).is_dir():
        return engine / GOLDENS
    if not workspace.spec("report").exists():
        raise InputError(f"{engine} has no goldens of its own.", "Name a folder: enginesmith verify GOLDENS")
    folder = Path(ReportSpec.read("report", workspace).approved_folder)
    finish_replacing(folder)
    if not folder.is_dir():
        choice = f" --target {workspace.target}" if workspace.target else ""
        raise InputError(
            f"This target has no approved goldens in {folder}.", f"Run `enginesmith approve{choice}` first."
        )
    return folder
