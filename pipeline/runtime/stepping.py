"""The Runner of every engine that computes one step at a time, and the little that such an engine must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from pipeline.errors import UnsupportedError
from pipeline.manifest import Manifest
from pipeline.runtime.decoding import decode
from pipeline.runtime.likelihood import Branch, Logprob
from pipeline.runtime.runner import (
    BASE,
    SLICE,
    Completion,
    OnTokens,
    Prompt,
    Runner,
    Sampling,
    decoded_tail,
    require_finite,
)

_PREFILL = 2048  # tokens of a row in one call, since an attention mask grows with their square


class Stepper(ABC):
    """A model with a KV cache of some rows. Each row has its own length, and its positions count from 0.

    There are at most `max_batch_size * max_beam_width` rows of at most `max_seq_len` tokens. A returned array need
    only stay valid until the next call.
    """

    eviction_obstacle: str | None = "this engine cannot move its cache"  # None if it implements `evict`
    prompt_table = False
    threads: int | None = None  # see `Runner.threads`

    @property
    def evicts(self) -> bool:
        return self.eviction_obstacle is None

    @abstractmethod
    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        """Begin with `rows` empty rows, all under one adapter.

        With a float32 [n, hidden] `table`, the id `vocab_size + i` stands for the embedding `table[i]`.
        """

    @abstractmethod
    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        """Append one or more tokens to every row. Returns float32 [rows, vocab]: the logits after each row's last.

        The rows are given unequal counts only in the first call after `start`.
        """

    @abstractmethod
    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        """Append to the only row. Returns float32 [len(tokens), vocab]: the logits after each token."""

    @abstractmethod
    def finish_scoring(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        """As `extend_scoring`, for every row and any counts: [all tokens, vocab]. Only `start` may follow."""

    @abstractmethod
    def reorder(self, parents: Sequence[int]) -> None:
        """Row i becomes a copy of row `parents[i]`. The number of rows may grow or shrink."""

    def evict(self, keep: int, drop: int) -> None:
        """Remove `drop` tokens after the first `keep` of the only row, and move the rest back by `drop` positions."""
        raise UnsupportedError(f"No token can be evicted: {self.eviction_obstacle}.", "Feed the kept tokens again.")

    def memory_mb(self) -> float | None:
        """See `Runner.memory_mb`."""
        return None

    def close(self) -> None:  # noqa: B027
        """Safe to call twice."""


class SteppingRunner(Runner):
    def __init__(self, stepper: Stepper, manifest: Manifest, adapters: int = 0) -> None:
        super().__init__(
            manifest.limits, manifest.vocab_size, manifest.end_ids, adapters=adapters, prompt_table=stepper.prompt_table
        )
        self.stepper = stepper
        self.threads = stepper.threads

    @property
    def longest_text(self) -> int:
        """The last token of an answer is never fed to the cache."""
        return max(self.limits.max_input_len, self.limits.max_seq_len - 1)

    def reset(self) -> None:
        self.stepper.start(1)

    def close(self) -> None:
        self.stepper.close()

    def memory_mb(self) -> float | None:
        return self.stepper.memory_mb()

    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling, on_tokens: OnTokens | None) -> list[Completion]:
        done: dict[int, Completion] = {}
        for adapter in dict.fromkeys(prompt.adapter for prompt in prompts):
            group = {index: prompt for index, prompt in enumerate(prompts) if prompt.adapter == adapter}
            logits = self._prefill(self._start(list(group.values())))
            histories = {index: list(prompt.ids) for index, prompt in group.items()}
            done |= decode(self.stepper, logits, histories, sampling, self.end_ids, on_tokens)
        return [done[index] for index in range(len(prompts))]

    def _score(self, prompt: Prompt) -> np.ndarray:
        return np.concatenate(list(self._score_slices(prompt, 0, decoded_tail(prompt.length))))

    def _score_slices(self, prompt: Prompt, start: int, decoded: int) -> Iterator[np.ndarray]:
        (ids,) = self._start([prompt])
        start += len(ids) - len(prompt.ids)
        if start:
            self._prefill([ids[:start]])
        prefilled = max(len(ids) - decoded, start)
        for first, end in pairwise([*range(start, prefilled, SLICE), prefilled]):
            yield self.stepper.extend_scoring(ids[first:end]).copy()
        for first in range(prefilled, len(ids), SLICE):
            yield np.stack([self.stepper.extend([[token]])[0].copy() for token in ids[first : first + SLICE]])

    def _fits(self, branches: Sequence[Branch]) -> bool:
        rows = [len(branch.fed) for branch in branches if branch.fed]
        return (
            len({branch.prompt for branch in branches}) <= self.limits.max_batch_size
            and len(rows) <= self.limits.max_batch_size * self.limits.max_beam_width
            and len(rows) * max(rows, default=0) <= 2 * SLICE
            # An engine may pad each row to the longest.
            and max(len(branch.prompt) for branch in branches) + max(rows, default=0) <= self.longest_text
        )

    def _logprobs(self, branches: Sequence[Branch]) -> list[Logprob]:
        """Each prompt is prefilled once, and its row is then copied for each continuation, as for a beam."""
        if not self._fits(branches):
            return super()._logprobs(branches)
        prompts = list(dict.fromkeys(branch.prompt for branch in branches))
        self.stepper.start(len(prompts), branches[0].adapter)
        firsts = require_finite(self._prefill([list(prompt) for prompt in prompts])).copy()
        logits = {branch: [firsts[prompts.index(branch.prompt), None]] for branch in branches}
        if longer := [branch for branch in branches if branch.fed]:
            self.stepper.reorder([prompts.index(branch.prompt) for branch in longer])
            scored = require_finite(self.stepper.finish_scoring([branch.fed for branch in longer]))
            for branch, end in zip(longer, accumulate(len(branch.fed) for branch in longer), strict=True):
                logits[branch].append(scored[end - len(branch.fed) : end])
        return [branch.logprob(logits[branch]) for branch in branches]

    def _prefill(self, rows: list[list[int]]) -> np.ndarray:
        """Rows may have unequal counts only in the first call, so the later ones take equal pieces of their ends."""
        later = (min(map(len, rows)) - 1) // _PREFILL * _PREFILL
        logits = self.stepper.extend([row[: len(row) - later] for row in rows])
        for left in range(later, 0, -_PREFILL):
            logits = self.stepper.extend([row[-left:][:_PREFILL] for row in rows])
        return logits

    def _start(self, prompts: list[Prompt]) -> list[list[int]]:
        """Start a row for each prompt, and return its ids with those of its virtual tokens in front."""
        tables = [prompt.virtual for prompt in prompts if prompt.virtual is not None]
        self.stepper.start(
            len(prompts), prompts[0].adapter, np.concatenate(tables, dtype=np.float32) if tables else None
        )
        edges = list(accumulate((prompt.length - len(prompt.ids) for prompt in prompts), initial=self.vocab_size))
        return [[*range(edges[row], edges[row + 1]), *map(int, prompt.ids)] for row, prompt in enumerate(prompts)]
