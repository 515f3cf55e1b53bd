"""Greedy, sampled and beam decoding over any cache. Penalties, word lists and beams behave as in transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pipeline.runtime.runner import Completion, OnTokens, Sampling, require_finite


class Cache(Protocol):
    """The part of `Stepper` that decoding uses."""

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray: ...
    def reorder(self, parents: Sequence[int]) -> None: ...


def decode(
    cache: Cache,
    logits: np.ndarray,
    prompts: dict[int, list[int]],
    sampling: Sampling,
    end_ids: Sequence[int],
    on_tokens: OnTokens | None = None,
) -> dict[int, Completion]:
    """Continue `prompts`, which fill the rows of `cache` in order and gave `logits` [rows, vocab].

    An answer's last token is never fed to the cache.
    """
    kind = _BeamSearch if sampling.num_beams > 1 else _SingleSearch
    searches = {index: kind(ids, sampling, end_ids, index) for index, ids in prompts.items()}
    active = dict(searches)
    while True:
        require_finite(logits)
        parents: list[int] = []
        tokens: list[list[int]] = []
        first = 0
        for index, search in list(active.items()):
            rows = search.rows
            moves = search.advance(logits[first : first + rows])
            parents += [first + parent for parent, _ in moves]
            tokens += [[token] for _, token in moves]
            first += rows
            if on_tokens:
                on_tokens(index, search.answers()[0])
            if not moves:
                del active[index]
        if not active:
            return {index: search.completion() for index, search in searches.items()}
        if parents != list(range(first)):
            cache.reorder(parents)
        logits = cache.extend(tokens)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def ends_with(tokens: Sequence[int], tail: Sequence[int]) -> bool:
    return len(tail) <= len(tokens) and list(tokens[len(tokens) - len(tail) :]) == list(tail)


def _penalised(scores: np.ndarray, prompt: list[int], answer: list[int], sampling: Sampling) -> np.ndarray:
    if sampling.repetition_penalty == 1 and not sampling.bad_words:
        return scores
    scores = scores.copy()
    history = prompt + answer
    penalty = np.float32(sampling.repetition_penalty)
    seen = scores[history]
    scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
    scores[[word[-1] for word in sampling.bad_words if ends_with(history, word[:-1])]] = -np.inf
    return scores


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Indices of the `count` highest scores, highest first."""
    top = np.sort(np.argpartition(-scores, count)[:count]) if count < len(scores) else np.arange(len(scores))
    return top[np.argsort(-scores[top], kind="stable")]


@dataclass
class _Search:
    prompt: list[int]
    sampling: Sampling
    end_ids: Sequence[int]
    index: int
    rows: int = 1

    def advance(self, logits: np.ndarray) -> list[tuple[int, int]]:
        """From [rows, vocab], the (parent row, token) of each row of the next step; none once the search is over."""
        raise NotImplementedError

    def answers(self) -> list[list[int]]:
        raise NotImplementedError

    def completion(self) -> Completion:
        return Completion(self.answers())

    def is_over(self, answer: list[int]) -> bool:
        return (
            len(answer) >= self.sampling.max_new_tokens
            or (answer[-1] in self.end_ids and not self.sampling.ignore_end)
            or any(ends_with(answer, word) for word in self.sampling.stop_words)
        )


@dataclass
class _SingleSearch(_Search):
    answer: list[int] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.sampling.seed + self.index)

    def advance(self, logits: np.ndarray) -> list[tuple[int, int]]:
        if self.sampling.keep_logits:
            self.kept.append(logits[0].copy())
        scores = _penalised(logits[0], self.prompt, self.answer, self.sampling)
        self.answer.append(int(scores.argmax()) if self.sampling.greedy else self._draw(scores))
        return [] if self.is_over(self.answer) else [(0, self.answer[-1])]

    def _draw(self, scores: np.ndarray) -> int:
        candidates = _best(scores, self.sampling.top_k or len(scores))
        probs = np.exp(log_softmax(scores[candidates].astype(np.float64) / self.sampling.temperature))
        if 0 < self.sampling.top_p < 1:
            probs = probs[: np.searchsorted(probs.cumsum(), self.sampling.top_p) + 1]
        return int(self.random.choice(candidates[: len(probs)], p=probs / probs.sum()))

    def answers(self) -> list[list[int]]:
        return [list(self.answer)]

    def completion(self) -> Completion:
        return Completion(self.answers(), np.stack(self.kept) if self.kept else None)


@dataclass
class _BeamSearch(_Search):
    running: list[tuple[float, list[int]]] = field(default_factory=lambda: [(0.0, [])])  # summed log-probability
    finished: list[tuple[float, list[int]]] = field(default_factory=list)  # the same, over the length penalty

    def advance(self, logits: np.ndarray) -> list[tuple[int, int]]:
        width = self.sampling.num_beams
        vocab = logits.shape[1]
        totals = np.concatenate(
            [
                _penalised(row, self.prompt, answer, self.sampling) + np.float32(score)
                for row, (score, answer) in zip(log_softmax(logits), self.running, strict=True)
            ]
        )
        norm = (len(self.running[0][1]) + 1) ** self.sampling.length_penalty
        # Enough candidates that `width` go on even if every beam's best ones end it.
        enough = (1 + len(self.end_ids) + len(self.sampling.stop_words)) * width
        running = []
        moves = []
        for rank, candidate in enumerate(_best(totals, enough)):
            parent, token = divmod(int(candidate), vocab)
            score = float(totals[candidate])
            answer = [*self.running[parent][1], token]
            if not self.is_over(answer):
                running.append((score, answer))
                moves.append((parent, token))
            elif rank < width:
                self.finished.append((score / norm, answer))
        self.finished = sorted(self.finished, key=lambda beam: -beam[0])[:width]
        self.running = running[:width]
        self.rows = len(running[:width])
        hopeless = not running or (len(self.finished) == width and running[0][0] / norm <= self.finished[-1][0])
        return [] if hopeless else moves[:width]

    def answers(self) -> list[list[int]]:
        return [answer for _, answer in self.finished]

    def completion(self) -> Completion:
        scores = [score * len(answer) ** self.sampling.length_penalty for score, answer in self.finished]
        return Completion(self.answers(), scores=scores)
