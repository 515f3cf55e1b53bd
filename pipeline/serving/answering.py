"""Runs one request's prompt on an engine, and gives its answer as pieces of text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from tokenizers.decoders import DecodeStream

from pipeline.runtime.decoding import log_softmax
from pipeline.runtime.runner import Prompt, Runner, Sampling, Stop
from pipeline.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: Prompt
    sampling: Sampling
    stops: Sequence[str] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to list with each
    echo: bool = False
    continues: bool = False  # the answer goes on with the prompt's text, so a blank at its start counts


@dataclass(frozen=True)
class ScoredToken:
    text: str
    logprob: float | None  # None for a text's very first token
    likeliest: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Piece:
    text: str = ""
    scored: tuple[ScoredToken, ...] = ()
    finish_reason: str | None = None  # on an answer's last piece
    new_tokens: int = 0  # likewise


def answer(
    runner: Runner, tokenizer: Tokenizer, job: Job, send: Callable[[Piece], None], wanted: Callable[[], bool]
) -> None:
    """Raises `Stop` as soon as the answer is no longer `wanted`."""
    text = _GrowingText(tokenizer, runner.end_ids, job.stops, job.prompt.ids if job.continues else ())
    held: list[Piece] = []  # log-probabilities come from a pass over the whole answer, so their pieces wait for it
    deliver = send if job.logprobs is None else held.append
    if job.echo:
        deliver(Piece(tokenizer.decode(job.prompt.ids)))

    def on_tokens(_: int, tokens: list[int]) -> None:
        for token in tokens[len(text.tokens) :]:
            deliver(Piece(text.add(token)))
            if text.stopped or not wanted():
                raise Stop

    with suppress(Stop):
        if job.sampling.max_new_tokens:
            runner.generate([job.prompt], job.sampling, on_tokens)
    if not wanted():
        raise Stop
    if job.logprobs is not None:
        scored = _scored(runner, tokenizer, job, text.tokens)
        sizes = [len(job.prompt.ids)] * job.echo + [1] * len(text.tokens)
        for piece, size in zip(held, sizes, strict=True):
            send(replace(piece, scored=tuple(next(scored) for _ in range(size))))
    ended = text.stopped or (bool(text.tokens) and text.tokens[-1] in runner.end_ids)
    send(Piece(text.rest(), finish_reason="stop" if ended else "length", new_tokens=len(text.tokens)))


class _GrowingText:
    """Gives out no part of a character, and nothing that may yet turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, end_ids: Sequence[int], stops: Sequence[str], before: Sequence[int] = ()
    ) -> None:
        self.tokens: list[int] = []
        self.stopped = False
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._stops = stops
        self._stream = DecodeStream(list(before), skip_special_tokens=True)
        self._before = list(before)
        self._text = ""
        self._given = 0

    def add(self, token: int) -> str:
        self.tokens.append(token)
        if token not in self._end_ids:
            self._text += self._stream.step(self._tokenizer.backend, token) or ""
        if found := [place for stop in self._stops if (place := self._text.find(stop, self._given)) >= 0]:
            self.stopped = True
            return self._give(min(found))
        starts = range(self._given, len(self._text))
        doubtful = (start for start in starts if any(stop.startswith(self._text[start:]) for stop in self._stops))
        return self._give(next(doubtful, len(self._text)))

    def rest(self) -> str:
        said = [token for token in self.tokens if token not in self._end_ids]
        start = len(self._tokenizer.decode(self._before)) + self._given
        return "" if self.stopped else self._tokenizer.decode(self._before + said)[start:]

    def _give(self, end: int) -> str:
        new = self._text[self._given : end]
        self._given = end
        return new


def _scored(runner: Runner, tokenizer: Tokenizer, job: Job, new: list[int]) -> Iterator[ScoredToken]:
    """Of the model itself, before any temperature or penalty."""

    def spelled(token: int) -> str:
        return tokenizer.decode([token], special_tokens=True)

    ids = [*job.prompt.ids, *new]
    first = 1 if job.echo else len(job.prompt.ids)
    if job.echo:
        yield ScoredToken(spelled(ids[0]), None)
    if first == len(ids):
        return
    slices = runner.score_slices(Prompt(ids[:-1], job.prompt.adapter), start=first - 1)
    rows = (row for logits in slices for row in log_softmax(logits))
    for token, row in zip(ids[first:], rows, strict=True):
        best = np.argsort(-row)[: job.logprobs].tolist()
        yield ScoredToken(spelled(token), float(row[token]), tuple((spelled(one), float(row[one])) for one in best))
