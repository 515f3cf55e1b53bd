"""Replays goldens against an engine, and tells a near-tie from a real difference."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.console import log, track
from pipeline.errors import InputError, UnsupportedError
from pipeline.evaluation.expectations import Expectations, Expected, ExpectedConversation
from pipeline.evaluation.goldens import first_difference
from pipeline.evaluation.verdict import Check
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.conversation import Conversation
from pipeline.runtime.decoding import log_softmax
from pipeline.runtime.runner import Prompt, Runner, Sampling

TOLERANCE = 0.25  # in logits: the better of the two tokens is at most 1.28 times as likely
Status = Literal["equal", "near-tie", "different", "not judged"]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    name: str
    status: Status
    prompt: str
    expected: list[int]
    actual: list[int]
    position: int | None = None  # of the first differing token, among the new ones
    margin: float | None = None  # there, the engine's logit for its own token less that for the expected one
    shortfall: float | None = None  # what the near-tie rule holds against the tolerance


@dataclass(frozen=True)
class Replay:
    outcomes: list[Outcome]
    tolerance: float | None  # None: equal tokens were demanded

    @property
    def passed(self) -> bool:
        return all(outcome.status != "different" for outcome in self.outcomes)

    @property
    def tally(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())

    def check(self, folder: str) -> Check:
        rule = "equal tokens demanded" if self.tolerance is None else "another platform, so near-ties pass"
        advice = "" if self.passed else ". `enginesmith verify` shows how; `enginesmith approve` accepts the change"
        reason = f"answers against {folder} ({rule}): {self.tally}{advice}"
        return Check(name="approved", passed=self.passed, reason=reason)


def replay(runner: Runner, tokenizer: Tokenizer, expectations: Expectations, tolerance: float | None) -> Replay:
    """With a `tolerance`, an answer that differs passes if its shortfall (see `_shortfall`) is no larger."""
    outcomes = [
        outcome
        for expected in track(expectations.cases, "Replaying")
        for outcome in _replay_case(runner, tokenizer, expected, tolerance)
    ]
    if expectations.conversation:
        outcomes += _replay_conversation(runner, tokenizer, expectations.conversation, exact=tolerance is None)
    return Replay(outcomes, tolerance)


def _replay_case(
    runner: Runner, tokenizer: Tokenizer, expected: Expected, tolerance: float | None
) -> Iterator[Outcome]:
    prompts, sampling = [Prompt(ids, expected.adapter) for ids in expected.case.prompts], expected.sampling
    for row, prompt in enumerate(prompts):
        runner.check_prompt(prompt, f"Row {row} of the golden {expected.name}", sampling.max_new_tokens)
    for row, completion in enumerate(runner.generate(prompts, sampling)):
        text = expected.texts[row] if row < len(expected.texts) else tokenizer.decode(prompts[row].ids)
        for beam, wanted in enumerate(expected.case.answers[row]):
            if (bad := next((token for token in wanted if not 0 <= token < runner.vocab_size), None)) is not None:
                raise InputError(
                    f"The golden {expected.name} has the id {bad}, outside the vocabulary of {runner.vocab_size}.",
                    "Check that it was made with this model. If that id is the fill, give --pad_id.",
                )
            actual = completion.beams[beam] if beam < len(completion.beams) else []
            if expected.cut and wanted[-1] not in runner.end_ids:
                actual = actual[: len(wanted)]
            name = f"{expected.name} row {row}" + f" beam {beam}" * (sampling.num_beams > 1)
            outcome = Outcome(name=name, status="equal", prompt=text, expected=wanted, actual=actual)
            yield _judged(outcome, runner, prompts[row], sampling, tolerance)


def _judged(outcome: Outcome, runner: Runner, prompt: Prompt, sampling: Sampling, tolerance: float | None) -> Outcome:
    wanted, actual = outcome.expected, outcome.actual
    if (position := first_difference(wanted, actual)) is None:
        return outcome
    outcome = replace(outcome, status="different", position=position)
    if position == min(len(wanted), len(actual)):
        return outcome  # one just stops, which no choice of token explains
    try:
        scores = _forced_scores(runner, prompt, wanted, sampling)
        own = _forced_scores(runner, prompt, actual, sampling) if sampling.num_beams > 1 else None
    except (InputError, UnsupportedError) as error:
        log.warning("%s has no margin, and so cannot be a near-tie: %s", outcome.name, error.problem)
        return outcome
    if own is None:
        shortfall = _shortfall(scores, wanted, sampling)
    else:
        shortfall = abs(_chosen(own, actual).mean() - _chosen(scores, wanted).mean())
    return replace(
        outcome,
        status="near-tie" if tolerance is not None and shortfall <= tolerance else "different",
        margin=float(scores[position, actual[position]] - scores[position, wanted[position]]),
        shortfall=float(shortfall),
    )


def _forced_scores(runner: Runner, prompt: Prompt, answer: list[int], sampling: Sampling) -> np.ndarray:
    """[len(answer), vocab]: what the decoder ranks at each step if it is fed `answer`. Beams rank log-probabilities."""
    ids, start = [*prompt.ids, *answer[:-1]], len(prompt.ids)
    scores = runner.score(Prompt(ids, prompt.adapter))[start - 1 :].copy()
    scores = log_softmax(scores) if sampling.num_beams > 1 else scores
    for step, row in enumerate(scores):
        seen = row[ids[: start + step]]
        penalty = sampling.repetition_penalty
        row[ids[: start + step]] = np.where(seen < 0, seen * penalty, seen / penalty)
    return scores


def _chosen(scores: np.ndarray, answer: Sequence[int]) -> np.ndarray:
    return scores[np.arange(len(answer)), answer]


def _shortfall(scores: np.ndarray, answer: list[int], sampling: Sampling) -> float:
    """How far the worst token of `answer` lies below those that the decoder could have picked in its place.

    Every token counts, so a near-tie early on does not excuse the rest of the answer.
    """
    ranked = -np.sort(-scores)[:, : 1 if sampling.greedy else sampling.top_k or None]
    last = np.full(len(ranked), ranked.shape[1] - 1)
    if 0 < sampling.top_p < 1:
        shares = np.exp(log_softmax(ranked / sampling.temperature)).cumsum(1)
        last = np.minimum(last, (shares < sampling.top_p).sum(1))
    return max(float((_chosen(ranked, last.tolist()) - _chosen(scores, answer)).max()), 0.0)


def _replay_conversation(
    runner: Runner, tokenizer: Tokenizer, expected: ExpectedConversation, *, exact: bool
) -> Iterator[Outcome]:
    """Ends at the first difference, since each turn builds on the last. An evicted cache cannot be scored again."""
    conversation = Conversation(runner, tokenizer, expected.sampling, cache=expected.cache, sinks=expected.sinks)
    for turn, (question, (wanted, *_)) in enumerate(zip(expected.questions, expected.case.answers, strict=False)):
        actual = conversation.say(question).answer
        position = first_difference(wanted, actual)
        yield Outcome(
            name=f"conversation turn {turn}",
            status="equal" if position is None else "different" if exact else "not judged",
            prompt=question,
            expected=wanted,
            actual=actual,
            position=position,
        )
        if position is not None:
            return
