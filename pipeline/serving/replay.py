"""Replays goldens against a server, and times it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import median

from pipeline.console import log
from pipeline.errors import InputError
from pipeline.goldens.replay import Outcome, Replay
from pipeline.manifest import Manifest
from pipeline.runtime.runner import BASE, Prompt, Sampling
from pipeline.serving.client import Query, Server
from pipeline.serving.judging import Judge
from pipeline.serving.names import served_names
from pipeline.serving.questions import Golden, ending_goldens
from pipeline.text.chats import Chat

_GRAVITY = ("equal", "near-tie", "different")


@dataclass(frozen=True, kw_only=True)
class ServerSpeed:
    concurrency: int
    requests: int
    first_token_ms: float  # the median
    slowest_first_token_ms: float
    tokens_per_s: float  # of all clients together, over the whole time


def served_models(server: Server, manifest: Manifest, model: str | None, adapter: int | None) -> dict[int, str]:
    """By uid, the name to ask for. One model stands for the first adapter, since that is what users get."""
    if adapter is not None and not BASE <= adapter < len(manifest.adapters):
        raise InputError(f"--adapter is {adapter}, but the engine has {len(manifest.adapters)}.", "Uids count from 0.")
    ours = {uid: name for name, uid in served_names(manifest).items()}
    if model is None:
        listed = server.models()
        if set(ours.values()) <= set(listed):
            return ours if adapter is None else {adapter: ours[adapter]}
        if len(listed) != 1:
            raise InputError(f"{server.url} lists the models {listed}.", "Name the one to verify with --model.")
        (model,) = listed
    usual = 0 if manifest.adapters else BASE
    return {usual if adapter is None else adapter: model}


def replay_on_server(judge: Judge, models: Mapping[int, str]) -> tuple[Replay, ServerSpeed]:
    """Each of the server's clients asks at least twice, so a golden may have several answers. Its worst counts."""
    server = judge.server
    goldens = [golden for golden in judge.goldens if golden.adapter in models]
    if not goldens:
        raise InputError(
            "These goldens have no greedy answer with one beam and no penalty, and a server can repeat no other.",
            "Build with [1, 1] in golden.cases, golden.top_k=1 and golden.repetition_penalty=1.",
        )
    if judge.runner:
        goldens += ending_goldens(judge.runner, judge.tokenizer, goldens)
    if not any(golden.answer[-1] in judge.end_ids for golden in goldens):
        log.warning("No answer reaches its end token, so the server's end tokens are not checked.")
    goldens = [_for_today(golden, judge) for golden in goldens]
    asked = list(islice(cycle(goldens), max(len(goldens), 2 * server.concurrency)))
    queries = [Query(models[golden.adapter], golden.prompt, golden.max_tokens) for golden in asked]
    server.ask(replace(queries[-1], max_tokens=1))  # a server may load its model on the first request
    start = time.perf_counter()
    replies = server.ask_all(queries)
    seconds = time.perf_counter() - start
    exchanges = zip(asked, queries, replies, strict=True)
    distinct = {(golden.name, reply.text): (golden, query, reply) for golden, query, reply in exchanges}
    waits = [1000 * reply.first_token_s for reply in replies]
    speed = ServerSpeed(
        concurrency=server.concurrency,
        requests=len(replies),
        first_token_ms=median(waits),
        slowest_first_token_ms=max(waits),
        tokens_per_s=sum(reply.new_tokens for reply in replies) / seconds,
    )
    return Replay(_worst([judge.judge(*one) for one in distinct.values()]), judge.tolerance), speed


def _for_today(golden: Golden, judge: Judge) -> Golden:
    """A template that prints the date gives the server another prompt than the golden has."""
    if not isinstance(golden.prompt, Chat):
        return golden
    chat = golden.prompt.plain()
    if replace(judge.tokenizer, today=None).render(**chat) == judge.tokenizer.render(**chat):
        return golden
    if judge.runner is None:
        log.warning("The template prints the date, so %s is sent as tokens, past the server's own.", golden.name)
        return replace(golden, prompt=golden.ids)
    ids = replace(judge.tokenizer, today=None).encode_chat(**chat)
    completion = judge.runner.generate([Prompt(ids, golden.adapter)], Sampling(max_new_tokens=golden.max_tokens))[0]
    return replace(golden, ids=ids, answer=completion.beams[0])


def _worst(outcomes: Sequence[Outcome]) -> list[Outcome]:
    worst: dict[str, Outcome] = {}
    for outcome in outcomes:
        earlier = worst.get(outcome.name, outcome)
        worst[outcome.name] = max(earlier, outcome, key=lambda one: _GRAVITY.index(one.status))
    return list(worst.values())
