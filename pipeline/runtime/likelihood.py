"""The log-probability of a continuation, and how requests for it are put into batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Logprob:
    total: float  # over the continuation's tokens, in nats
    greedy: bool  # each of them is the model's first choice


@dataclass(frozen=True)
class Branch:
    """A prompt and one way for it to go on."""

    adapter: int
    prompt: tuple[int, ...]
    continuation: tuple[int, ...]

    @property
    def fed(self) -> tuple[int, ...]:
        """Nothing is asked after the last token, so the model never reads it."""
        return self.continuation[:-1]

    def logprob(self, slices: Iterable[np.ndarray]) -> Logprob:
        """`slices` are [positions, vocab], and together the logits before each token of the continuation."""
        total = 0.0
        greedy = True
        rows = (row for logits in slices for row in logits)
        for row, token in zip(rows, self.continuation, strict=True):
            best = row.max()
            total += float(row[token] - best - np.log(np.exp(row - best).sum()))
            greedy &= int(row.argmax()) == token
        return Logprob(total, greedy)


def in_batches(branches: Iterable[Branch], fits: Callable[[Sequence[Branch]], bool]) -> Iterator[list[Branch]]:
    """Each under one adapter, with prompts of like length. A prompt's branches part only if they fill a batch."""
    by_prompt: dict[tuple[int, int, tuple[int, ...]], list[Branch]] = {}
    for branch in dict.fromkeys(branches):
        by_prompt.setdefault((branch.adapter, len(branch.prompt), branch.prompt), []).append(branch)
    batch: list[Branch] = []
    for _, siblings in sorted(by_prompt.items()):
        for part in [siblings] if fits(siblings) else [[branch] for branch in siblings]:
            if batch and not (batch[0].adapter == part[0].adapter and fits(batch + part)):
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch
