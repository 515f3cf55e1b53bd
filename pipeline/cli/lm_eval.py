"""`enginesmith lm-eval ...`: the command line of lm-evaluation-harness, with the model `enginesmith` added."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pipeline.cli.choosing import chosen_workspace
from pipeline.engines.opening import open_engine
from pipeline.errors import InputError
from pipeline.runtime.runner import BASE, Prompt
from pipeline.tasks.candidate import Candidate, RunnerCandidate
from pipeline.tasks.layout import require_harness
from pipeline.text.tokenizer import Tokenizer
from pipeline.workspace import ENGINE

# The harness gives these to every model. An engine's are fixed when it is built.
_FIXED = {"batch_size", "max_batch_size", "device"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # every flag is the harness's
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> None:
    require_harness("This command")
    import lm_eval.models  # noqa: F401  # it lists its own models only while none is registered
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model

    from pipeline.tasks.harness_model import HarnessModel

    with ExitStack() as opened:

        @register_model("enginesmith")
        class EngineModel(HarnessModel):
            def __init__(self, **settings: Any) -> None:
                super().__init__(_candidate(opened, **settings), "The task")

        sys.argv = ["enginesmith lm-eval", *arguments.arguments]
        cli_evaluate()


def _candidate(
    opened: ExitStack,
    engine_dir: Any = None,
    target: str | None = None,
    adapter: int | None = None,
    threads: int | None = None,
    **others: Any,
) -> Candidate:
    if unknown := others.keys() - _FIXED:
        raise InputError(f"--model_args has {min(unknown)}.", "It takes engine_dir, target, adapter and threads.")
    folder = Path(str(engine_dir)) if engine_dir else chosen_workspace(target).path(ENGINE)
    runner = opened.enter_context(open_engine(folder, threads=threads))
    if adapter is None:
        adapter = 0 if runner.adapters else BASE
    runner.check_prompt(Prompt([0], adapter), "--model_args")
    positions = runner.limits.max_input_len
    return RunnerCandidate.of(runner, Tokenizer.read(folder), adapter, positions)
