"""A model as a task sees it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.console import track
from pipeline.errors import InputError
from pipeline.runtime.likelihood import Logprob
from pipeline.runtime.runner import Prompt, Runner, Sampling
from pipeline.text.chats import Chat
from pipeline.text.tokenizer import Tokenizer

NEW_TOKENS = 256  # where nothing says otherwise, as in `chat` and in the harness


@dataclass(frozen=True)
class Question:
    where: str  # for errors
    ids: Sequence[int]
    # For a model that takes text: the conversation that `ids` encode, and the texts that end an answer.
    chat: Chat | None = None
    stops: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Candidate(ABC):
    tokenizer: Tokenizer
    end_ids: Sequence[int]
    vocab_size: int
    positions: int  # the most tokens of a question and its answer

    @abstractmethod
    def write(self, questions: Sequence[Question], samplings: Sequence[Sampling], label: str) -> list[str]:
        """The answers, without their end tokens."""

    @abstractmethod
    def logprobs(self, questions: Sequence[Question], endings: Sequence[Sequence[int]], label: str) -> list[Logprob]:
        """Raises NoLogitsError if this model cannot tell them."""


@dataclass(frozen=True, kw_only=True)
class RunnerCandidate(Candidate):
    runner: Runner
    adapter: int

    @classmethod
    def of(cls, runner: Runner, tokenizer: Tokenizer, adapter: int, positions: int) -> Self:
        sizes = {"vocab_size": runner.vocab_size, "positions": positions}
        return cls(runner=runner, adapter=adapter, tokenizer=tokenizer, end_ids=runner.end_ids, **sizes)

    def write(self, questions: Sequence[Question], samplings: Sequence[Sampling], label: str) -> list[str]:
        # An end token need not be a special one, which decoding would leave out.
        answers = self._generate(questions, samplings, label)
        return [self.tokenizer.decode([token for token in answer if token not in self.end_ids]) for answer in answers]

    def _generate(self, questions: Sequence[Question], samplings: Sequence[Sampling], label: str) -> list[list[int]]:
        """Each batch has one sampling, and questions of like length."""
        alike: dict[Sampling, list[int]] = {}
        for index in sorted(range(len(questions)), key=lambda index: len(questions[index].ids)):
            self._check_length(questions[index], samplings[index].max_new_tokens)
            alike.setdefault(samplings[index], []).append(index)
        size = self.runner.limits.max_batch_size
        batches = [group[start : start + size] for group in alike.values() for start in range(0, len(group), size)]
        answers: dict[int, list[int]] = {}
        for batch in track(batches, label):
            prompts = [Prompt(questions[index].ids, self.adapter) for index in batch]
            completions = self.runner.generate(prompts, samplings[batch[0]])
            answers |= zip(batch, (completion.beams[0] for completion in completions), strict=True)
        return [answers[index] for index in range(len(questions))]

    def logprobs(self, questions: Sequence[Question], endings: Sequence[Sequence[int]], label: str) -> list[Logprob]:
        for question, ending in zip(questions, endings, strict=True):
            self._check_length(Question(question.where, [*question.ids, *ending[:-1]]), 0)
        return self.runner.logprobs([Prompt(question.ids, self.adapter) for question in questions], endings, label)

    def _check_length(self, question: Question, new_tokens: int) -> None:
        """An engine that is shorter than its model would be asked less than the original was, so nothing is cut."""
        length = len(question.ids)
        limits = self.runner.limits
        if length + new_tokens > self.positions:
            raise InputError(f"{question.where} has {length} tokens; the model takes {self.positions}.", "Shorten it.")
        if length > limits.max_input_len:
            raise InputError(
                f"{question.where} has {length} tokens; the engine takes {limits.max_input_len}.",
                "Raise engine.max_seq_len, and engine.max_input_len if you have set it.",
            )
        if length + new_tokens > limits.max_seq_len:
            raise InputError(
                f"{question.where} has {length} tokens, and {new_tokens} new ones would pass the engine's "
                f"{limits.max_seq_len}.",
                "Lower tasks.max_new_tokens, or raise engine.max_seq_len.",
            )
