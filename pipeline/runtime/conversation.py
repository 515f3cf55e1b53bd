"""Endless conversations in a bounded cache: the first tokens (attention sinks) and the most recent ones stay."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.errors import InputError, UnsupportedError
from pipeline.runtime.decoding import decode, ends_with
from pipeline.runtime.runner import BASE, OnTokens, Prompt, Runner, Sampling, Stop
from pipeline.runtime.stepping import Stepper, SteppingRunner
from pipeline.text.tokenizer import Tokenizer

_MARK = "Enginesmith marks the answer"


class Window:
    """Which tokens are kept. Room is made an eighth of the cache at a time, since each eviction moves all of it."""

    def __init__(self, capacity: int, sinks: int) -> None:
        if capacity < sinks + 2:
            raise InputError(f"A cache of {capacity} tokens leaves no room beside {sinks} sinks.", "Make it larger.")
        self.capacity = capacity
        self.sinks = sinks
        self.tokens: list[int] = []
        self.evicted = 0

    def make_room(self, count: int) -> int:
        """Forget enough tokens for `count` more, and return how many went."""
        overflow = len(self.tokens) + count - self.capacity
        drop = (
            min(max(overflow, (self.capacity - self.sinks) // 8), len(self.tokens) - self.sinks) if overflow > 0 else 0
        )
        del self.tokens[self.sinks : self.sinks + drop]
        self.evicted += drop
        return drop

    def admit(self, tokens: Sequence[int]) -> Iterator[tuple[int, Sequence[int]]]:
        """Take `tokens` in pieces that fit. Yields (tokens dropped, piece) before each piece joins `self.tokens`."""
        while tokens:
            size = max(self.capacity - len(self.tokens), (self.capacity - self.sinks) // 2)
            piece = tokens[:size]
            tokens = tokens[size:]
            yield self.make_room(len(piece)), piece
            self.tokens += piece


class SinkCache:
    """One row of a Stepper that never overflows. Positions count inside the cache, as in StreamingLLM."""

    def __init__(self, stepper: Stepper, window: Window, adapter: int = BASE) -> None:
        self.stepper = stepper
        self.window = window
        self.adapter = adapter
        stepper.start(1, adapter)

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        for piece in self._pieces(tokens[0]):
            logits = self.stepper.extend([piece])
        return logits

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        return np.concatenate([self.stepper.extend_scoring(piece).copy() for piece in self._pieces(tokens)])

    def reorder(self, parents: Sequence[int]) -> None:
        raise UnsupportedError("A conversation cannot use beam search.", "Use one beam.")

    def _pieces(self, tokens: Sequence[int]) -> Iterator[Sequence[int]]:
        for dropped, piece in self.window.admit(tokens):
            if dropped and self.stepper.evicts:
                self.stepper.evict(self.window.sinks, dropped)
            elif dropped:
                self.stepper.start(1, self.adapter)
                if self.window.tokens:
                    self.stepper.extend([self.window.tokens])
            yield piece


@dataclass(frozen=True, kw_only=True)
class Turn:
    prompt: list[int]  # the tokens that this turn added before the answer
    answer: list[int]
    cache_length: int
    seconds: float


class Conversation:
    """Has the runner's cache to itself: call nothing else on the runner between turns."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        sampling: Sampling,
        *,
        cache: int,
        sinks: int,
        adapter: int = BASE,
        system: str | None = None,
    ) -> None:
        if sampling.num_beams > 1:
            raise UnsupportedError("A conversation cannot use beam search.", "Use one beam.")
        if cache > (longest := runner.limits.max_input_len):
            raise InputError(
                f"A cache of {cache} tokens is more than the engine's max_input_len of {longest}.",
                "Use a smaller cache, or rebuild with a larger engine.max_seq_len.",
            )
        runner.check_prompt(Prompt([0], adapter), "The conversation")
        runner.check_sampling(sampling, streaming=False)
        self.runner = runner
        self.sampling = sampling
        self.adapter = adapter
        self.system = system  # a change takes effect at `reset`
        self.tokenizer = tokenizer.for_chat()
        self._stepper = runner.stepper if isinstance(runner, SteppingRunner) else None
        self._shape = cache, sinks
        self.reset()

    @property
    def eviction_obstacle(self) -> str | None:
        return self._stepper.eviction_obstacle if self._stepper else Stepper.eviction_obstacle

    @property
    def mode(self) -> str:
        """`evict` moves the cache in place. `reprefill`, which is slower, computes the kept tokens again."""
        return "reprefill" if self.eviction_obstacle else "evict"

    def reset(self) -> None:
        self.window = Window(*self._shape)
        self._cache = SinkCache(self._stepper, self.window, self.adapter) if self._stepper else None
        self._turns = 0
        self._unfed: list[int] = []

    def say(self, text: str, on_tokens: Callable[[list[int]], None] | None = None) -> Turn:
        """If `on_tokens` raises `Stop`, the answer ends there, and the conversation goes on from it."""
        if not text.strip():
            raise InputError("The turn is empty.", "Write something.")
        start = time.perf_counter()
        prompt = self._encode(text)
        self.runner.check_ids(prompt, "The turn")
        sampling = replace(self.sampling, seed=self.sampling.seed + self._turns)
        answering = self._answer_by_steps if self._cache else self._answer_by_requests
        answer = answering(self._unfed + prompt, sampling, on_tokens)
        # The template closes an answer in its own way, so an end token is not carried into the next turn.
        self._unfed = [] if answer[-1] in self.runner.end_ids else answer[-1:]
        self._turns += 1
        seconds = time.perf_counter() - start
        return Turn(prompt=prompt, answer=answer, cache_length=len(self.window.tokens), seconds=seconds)

    def _encode(self, text: str) -> list[int]:
        """The first turn whole; after that, what the template puts between one answer and the next."""
        question = {"role": "user", "content": text}
        if not self._turns:
            opening = [] if self.system is None else [{"role": "system", "content": self.system}]
            return self.tokenizer.encode_chat([*opening, question])
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}] * min(self._turns, 999)
        between = self.tokenizer.render([*earlier, question]).split(_MARK, len(earlier) // 2)[-1]
        return self.tokenizer.encode_within(between)

    def _answer_by_steps(
        self, new: list[int], sampling: Sampling, on_tokens: Callable[[list[int]], None] | None
    ) -> list[int]:
        assert self._cache
        logits = self._cache.extend([new])
        history = {0: list(self.window.tokens)}
        return _until_stopped(partial(decode, self._cache, logits, history, sampling, self.runner.end_ids), on_tokens)[
            0
        ]

    def _answer_by_requests(
        self, new: list[int], sampling: Sampling, on_tokens: Callable[[list[int]], None] | None
    ) -> list[int]:
        """For an engine that decodes for itself: one request for each stretch between two evictions."""
        answer: list[int] = []
        report = (lambda tokens: on_tokens(answer + tokens)) if on_tokens else None
        while True:
            list(self.window.admit(new))
            room = min(self.window.capacity - len(self.window.tokens) + 1, sampling.max_new_tokens - len(answer))
            room = min(room, self.runner.limits.max_seq_len - len(self.window.tokens))
            request = [Prompt(list(self.window.tokens), self.adapter)]
            generate = partial(self.runner.generate, request, replace(sampling, max_new_tokens=room))
            part, interrupted = _until_stopped(generate, report)
            answer.extend(part)
            self.window.tokens += part[:-1]
            new = part[-1:]
            ended = answer[-1] in self.runner.end_ids and not sampling.ignore_end
            stopped = any(ends_with(answer, word) for word in sampling.stop_words)
            if interrupted or ended or stopped or len(answer) >= sampling.max_new_tokens:
                return answer


def _until_stopped(
    generate: Callable[[OnTokens | None], Any], on_tokens: Callable[[list[int]], None] | None
) -> tuple[list[int], bool]:
    """The answer to one prompt, and whether `on_tokens` cut it short."""
    latest: list[int] = []

    def report(_: int, tokens: list[int]) -> None:
        assert on_tokens
        latest[:] = tokens
        on_tokens(tokens)

    try:
        return generate(report if on_tokens else None)[0].beams[0], False
    except Stop:
        return latest, True
