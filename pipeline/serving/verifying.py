"""Checks a server against an engine folder's goldens and tasks."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from pipeline.console import log
from pipeline.engines.opening import open_engine
from pipeline.errors import UnsupportedError
from pipeline.goldens.expectations import Expectations
from pipeline.goldens.replay import Replay
from pipeline.manifest import Manifest
from pipeline.runtime.runner import BASE
from pipeline.serving.client import Server
from pipeline.serving.judging import Judge
from pipeline.serving.questions import greedy_goldens
from pipeline.serving.remote import ServerCandidate
from pipeline.serving.replay import ServerSpeed, replay_on_server
from pipeline.sources.sampling_defaults import sampling_defaults
from pipeline.tasks.answers import Answers
from pipeline.tasks.own import OnUnscored
from pipeline.tasks.suite import answer_with, read_suite
from pipeline.text.tokenizer import Tokenizer


def verify_server(
    server: Server,
    models: Mapping[int, str],
    folder: Path,
    manifest: Manifest,
    expectations: Expectations,
    tolerance: float | None,
    *,
    with_engine: bool,
) -> tuple[Replay, ServerSpeed]:
    """`with_engine` also opens the folder here, as the better judge of near-ties."""
    tokenizer = Tokenizer.read(folder)
    with ExitStack() as opened:
        runner = None
        try:
            runner = opened.enter_context(open_engine(folder)) if with_engine else None
        except UnsupportedError as error:
            log.info("Near-ties are judged by the server's own log-probabilities, since %s", error.problem)
        judge = Judge(
            server=server,
            tokenizer=tokenizer,
            end_ids=manifest.end_ids,
            goldens=greedy_goldens(expectations, tokenizer),
            runner=runner,
            tolerance=tolerance,
            penalised=sampling_defaults(folder).get("repetition_penalty", 1) != 1,
        )
        return replay_on_server(judge, models)


def answer_on_server(
    server: Server, models: Mapping[int, str], tasks: Path, manifest: Manifest, on_unscored: OnUnscored
) -> Answers:
    """As at the build, an engine with adapters answers under those alone."""
    candidates = {
        uid: ServerCandidate(
            server=server,
            model=model,
            tokenizer=Tokenizer.read(tasks.parent),
            end_ids=manifest.end_ids,
            vocab_size=manifest.vocab_size,
            positions=read_suite(tasks).positions,
        )
        for uid, model in models.items()
        if uid != BASE or not manifest.adapters
    }
    if not candidates:
        on_unscored("the tasks", "they were judged only under the adapters")
    return answer_with(tasks, candidates, on_unscored)
