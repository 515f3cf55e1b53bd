"""The one interface through which callers run any engine, or the original model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.console import track
from pipeline.errors import ArtifactError, InputError, UnsupportedError
from pipeline.limits import Limits
from pipeline.runtime.likelihood import Branch, Logprob, in_batches

BASE = -1  # the adapter uid that means no adapter
# Called with a prompt's index and all of its new tokens so far.
OnTokens = Callable[[int, list[int]], None]
SLICE = 256  # positions whose logits are held at once


class Stop(Exception):
    """An `OnTokens` raises it to end a generation early. It reaches the caller, and the runner stays usable."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Only these settings count. A model's own generation defaults never do."""

    max_new_tokens: int
    num_beams: int = 1
    temperature: float = 1.0
    top_k: int = 1  # 1 is greedy; 0 is off
    top_p: float = 0.0  # 0 is off
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop_words: tuple[tuple[int, ...], ...] = ()  # an answer ends with, and keeps, any of these token sequences
    bad_words: tuple[tuple[int, ...], ...] = ()  # none of these token sequences is ever completed
    ignore_end: bool = False  # go on past end tokens, for timing
    keep_logits: bool = False

    @property
    def greedy(self) -> bool:
        """As in TensorRT-LLM, having both top_k and top_p off is greedy too."""
        return self.top_k == 1 or (self.top_k == 0 and self.top_p == 0)


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    adapter: int = BASE
    virtual: np.ndarray | None = None  # prompt tuning: [tokens, hidden] embeddings that go before `ids`

    @property
    def length(self) -> int:
        return len(self.ids) + (0 if self.virtual is None else len(self.virtual))


@dataclass(frozen=True)
class Completion:
    beams: list[list[int]]  # new tokens only, up to and including an end token; best beam first
    logits: np.ndarray | None = None  # with `keep_logits`: float32 [steps, vocab], before any penalty
    # After a beam search, if the engine tells them: the sum of each beam's log-probabilities, with no length penalty.
    scores: list[float] | None = None


class Runner(ABC):
    """Owns all of its state: two runners on one engine folder never affect each other.

    The public methods check their input and split it into batches; an engine implements the underscored ones.
    """

    adapter_beams = True  # whether beam search works under an adapter
    threads: int | None = None  # how many CPU threads it computes on; None for torch's own choice, or on a GPU

    def __init__(
        self, limits: Limits, vocab_size: int, end_ids: Sequence[int], *, adapters: int = 0, prompt_table: bool = False
    ) -> None:
        self.limits = limits
        self.vocab_size = vocab_size
        self.end_ids = tuple(end_ids)
        self.adapters = adapters  # how many run-time adapters are loaded
        self.prompt_table = prompt_table  # whether `Prompt.virtual` is taken

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, on_tokens: OnTokens | None = None
    ) -> list[Completion]:
        """One completion for each prompt, however many there are."""
        self.check_sampling(sampling, streaming=on_tokens is not None)
        for index, prompt in enumerate(prompts):
            self.check_prompt(prompt, f"Prompt {index}", sampling.max_new_tokens)
            if sampling.num_beams > 1 and prompt.adapter != BASE and not self.adapter_beams:
                raise UnsupportedError(
                    "This engine cannot combine beam search with an adapter.", "Use one beam, or lora.mode=merged."
                )
        completions: list[Completion] = []
        for start in range(0, len(prompts), self.limits.max_batch_size):
            batch = prompts[start : start + self.limits.max_batch_size]
            report = renumbered(on_tokens, start)
            completions += self._generate(batch, replace(sampling, seed=sampling.seed + start), report)
        return completions

    def score(self, prompt: Prompt) -> np.ndarray:
        """float32 [len(prompt.ids), vocab]: row i holds the logits of the token after `ids[i]`."""
        self.check_prompt(prompt, "The text to score")
        return require_finite(self._score(prompt))

    @property
    def longest_text(self) -> int:
        """How many tokens `score_slices` takes."""
        return self.limits.max_input_len

    def score_slices(self, prompt: Prompt, *, start: int = 0, decoded: int = 0) -> Iterator[np.ndarray]:
        """The rows of `score` from `start` on, at most SLICE at a time. Call nothing else until the last has come.

        Where the engine allows it, the last `decoded` tokens go in one at a time, as the tokens of an answer do.
        """
        self.check_prompt(replace(prompt, ids=prompt.ids[: self.limits.max_input_len]), "The text to score")
        self.check_ids(prompt.ids, "The text to score")
        if prompt.length > self.longest_text:
            raise InputError(
                f"The text to score has {prompt.length} tokens; the engine takes {self.longest_text}.",
                "Shorten it, or rebuild with a larger engine.max_seq_len.",
            )
        return map(require_finite, self._score_slices(prompt, start, decoded))

    def logprobs(
        self, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]], label: str = "Scoring"
    ) -> list[Logprob]:
        """Of each continuation after its own prompt. Equal prompts are computed once, where the engine allows it."""
        branches = []
        for index, (prompt, continuation) in enumerate(zip(prompts, continuations, strict=True)):
            if prompt.virtual is not None:
                raise UnsupportedError("A prompt table cannot be combined with logprobs.", "Use `score`.")
            self.check_prompt(Prompt([*prompt.ids, *continuation[:-1]], prompt.adapter), f"Text {index}")
            self.check_prompt(prompt, f"Prompt {index}")
            self.check_ids(continuation, f"Continuation {index}")
            branches.append(Branch(prompt.adapter, tuple(map(int, prompt.ids)), tuple(map(int, continuation))))
        found: dict[Branch, Logprob] = {}
        for batch in track(list(in_batches((one for one in branches if one.continuation), self._fits)), label):
            found |= zip(batch, self._logprobs(batch), strict=True)
        return [found[branch] if branch.continuation else Logprob(0.0, True) for branch in branches]

    def reset(self) -> None:  # noqa: B027
        """Forget any cached tokens."""

    def close(self) -> None:  # noqa: B027
        """Free the engine's memory and processes. Safe to call twice."""

    def memory_mb(self) -> float | None:
        """Peak accelerator memory so far; None where the peak of this process is the figure that counts."""
        return None

    @abstractmethod
    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling, on_tokens: OnTokens | None) -> list[Completion]:
        """At most `max_batch_size` prompts, already checked."""

    @abstractmethod
    def _score(self, prompt: Prompt) -> np.ndarray: ...

    def _score_slices(self, prompt: Prompt, start: int, decoded: int) -> Iterator[np.ndarray]:
        logits = self._score(prompt)
        for first in range(start, len(logits), SLICE):
            yield np.array(logits[first : first + SLICE], np.float32)

    def _fits(self, branches: Sequence[Branch]) -> bool:
        """Whether `_logprobs` takes these at once. It is given a single branch even if that does not fit."""
        return len({(branch.prompt, branch.fed) for branch in branches}) == 1 and len(branches[0].fed) < SLICE

    def _logprobs(self, branches: Sequence[Branch]) -> list[Logprob]:
        """These differ in their last token alone, as the letters of a multiple choice do."""
        first = branches[0]
        slices = self.score_slices(Prompt(first.prompt + first.fed, first.adapter), start=len(first.prompt) - 1)
        logits = list(slices) if len(branches) > 1 else slices
        return [branch.logprob(logits) for branch in branches]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_prompt(self, prompt: Prompt, label: str, new_tokens: int = 0) -> None:
        limits = self.limits
        if not len(prompt.ids):
            raise InputError(f"{label} is empty.", "Give it at least one token.")
        self.check_ids(prompt.ids, label)
        if prompt.length > limits.max_input_len:
            raise InputError(
                f"{label} has {prompt.length} tokens; the engine takes {limits.max_input_len}.",
                "Shorten it, or rebuild with a larger engine.max_input_len and engine.max_seq_len.",
            )
        if prompt.length + new_tokens > limits.max_seq_len:
            raise InputError(
                f"{label} has {prompt.length} tokens, and {new_tokens} new ones would pass the engine's "
                f"{limits.max_seq_len}.",
                "Ask for fewer new tokens, or rebuild with a larger engine.max_seq_len.",
            )
        if not BASE <= prompt.adapter < self.adapters:
            raise InputError(
                f"{label} asks for adapter {prompt.adapter}, but {self.adapters} are loaded.",
                "Uids count from 0 in the order of lora.sources or --lora_dir; -1 is the base model.",
            )
        if prompt.virtual is not None and not self.prompt_table:
            raise UnsupportedError(
                "This engine takes no prompt table.",
                "docs/engines.md lists the engines that take one, and what they need for it.",
            )

    def check_ids(self, ids: Sequence[int], label: str) -> None:
        if (bad := next((token for token in ids if not 0 <= token < self.vocab_size), None)) is not None:
            raise InputError(
                f"{label} has the token id {bad}, outside the vocabulary of {self.vocab_size}.",
                "Check that it was made with this model's tokenizer.",
            )

    def check_sampling(self, sampling: Sampling, *, streaming: bool) -> None:
        for word in (*sampling.stop_words, *sampling.bad_words):
            self.check_ids(word, "A stop word or bad word")
        if sampling.num_beams > self.limits.max_beam_width:
            raise UnsupportedError(
                f"{sampling.num_beams} beams were asked for; the engine takes {self.limits.max_beam_width}.",
                "Ask for fewer, or rebuild with a larger engine.max_beam_width.",
            )
        wishes = {"sampling": not sampling.greedy, "streaming": streaming, "logits output": sampling.keep_logits}
        for wish, asked in wishes.items():
            if asked and sampling.num_beams > 1:
                raise UnsupportedError(f"Beam search cannot be combined with {wish}.", "Use one beam.")


def decoded_tail(length: int) -> int:
    """How many of a text's last tokens to score one at a time: decoding has kernels of its own."""
    return min(length // 16, 16)


def renumbered(on_tokens: OnTokens | None, first: int) -> OnTokens | None:
    """The callback for a batch whose first prompt has the index `first`."""
    return (lambda row, tokens: on_tokens(first + row, tokens)) if on_tokens else None


def require_finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise ArtifactError(
            "The model gave a non-finite logit: a weight is damaged, or 16-bit arithmetic overflowed.",
            "For overflow, set engine.dtype (and reference.dtype) to bfloat16 or float32.",
        )
    return logits
