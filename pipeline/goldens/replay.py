"""Replays goldens against an engine, and tells a near-tie from a real difference."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pipeline.console import log, track
from pipeline.errors import InputError, UnsupportedError
from pipeline.goldens.arrays import encode_input, first_difference
from pipeline.goldens.choices import chosen, forced_logits, ranked_scores, shortfall
from pipeline.goldens.expectations import Expectations, Expected, ExpectedConversation
from pipeline.results import Check
from pipeline.runtime.conversation import Conversation
from pipeline.runtime.runner import Prompt, Runner, Sampling
from pipeline.text.tokenizer import Tokenizer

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
    cause: str | None = None  # for a difference in the text around the tokens, which no near-tie excuses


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
        cause = next((f"; {outcome.cause}" for outcome in self.outcomes if outcome.cause), "")
        reason = f"answers against {folder} ({rule}): {self.tally}{cause}{advice}"
        return Check(name="approved", passed=self.passed, reason=reason)


def replay(runner: Runner, tokenizer: Tokenizer, expectations: Expectations, tolerance: float | None) -> Replay:
    """With a `tolerance`, an answer that differs passes if its shortfall (see `choices.shortfall`) is no larger."""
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
    sampling = expected.sampling
    prompts = [
        Prompt(_encoded(expected, row, tokenizer), expected.adapter) for row in range(len(expected.case.prompts))
    ]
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
            name = f"{expected.name} row {row}"
            if sampling.num_beams > 1:
                name += f" beam {beam}"
            outcome = Outcome(name=name, status="equal", prompt=text, expected=wanted, actual=actual)
            written = expected.answers[row][beam] if expected.answers else None
            cause = _prompt_change(expected.case.prompts[row], prompts[row].ids, tokenizer)
            if not cause and actual == wanted and written not in (None, tokenizer.decode(actual)):
                cause = f"the approved answer was decoded as {written!r}, and now is not"
            if cause:
                yield replace(outcome, status="different", position=first_difference(wanted, actual), cause=cause)
            else:
                yield _judged(outcome, runner, prompts[row], sampling, tolerance)


def _encoded(expected: Expected, row: int, tokenizer: Tokenizer) -> list[int]:
    """The prompt as this engine encodes it. Only one that was given as ids is taken as it was stored."""
    stored = expected.case.prompts[row]
    given = expected.inputs[row] if expected.inputs else {}
    if given.get("or_decoded") and tokenizer.decode(stored) == given["text"]:
        return stored
    ids = encode_input(given, tokenizer)
    return stored if ids is None else ids


def _prompt_change(stored: Sequence[int], now: Sequence[int], tokenizer: Tokenizer) -> str | None:
    position = first_difference(stored, now)
    if position is None:
        return None
    old, new = (tokenizer.decode(ids[position : position + 12], special_tokens=True) for ids in (stored, now))
    return (
        f"the template or the tokenizer has changed: from its token {position}, the prompt was {old!r} and is {new!r}"
    )


def _judged(outcome: Outcome, runner: Runner, prompt: Prompt, sampling: Sampling, tolerance: float | None) -> Outcome:
    wanted = outcome.expected
    actual = outcome.actual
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
        gap = shortfall(scores, wanted, sampling)
    else:
        gap = abs(chosen(own, actual).mean() - chosen(scores, wanted).mean())
    return replace(
        outcome,
        status="near-tie" if tolerance is not None and gap <= tolerance else "different",
        margin=float(scores[position, actual[position]] - scores[position, wanted[position]]),
        shortfall=float(gap),
    )


def _forced_scores(runner: Runner, prompt: Prompt, answer: list[int], sampling: Sampling) -> np.ndarray:
    return ranked_scores(forced_logits(runner, prompt, answer), prompt, answer, sampling)


def _replay_conversation(
    runner: Runner, tokenizer: Tokenizer, expected: ExpectedConversation, *, exact: bool
) -> Iterator[Outcome]:
    """Ends at the first difference, since each turn builds on the last. An evicted cache cannot be scored again."""
    conversation = Conversation(runner, tokenizer, expected.sampling, cache=expected.cache, sinks=expected.sinks)
    turns = zip(expected.questions, expected.case.prompts, expected.case.answers, strict=False)
    for number, (question, stored, (wanted, *_)) in enumerate(turns):
        turn = conversation.say(question)
        position = first_difference(wanted, turn.answer)
        cause = _prompt_change(stored, turn.prompt, tokenizer)
        status: Status = "equal"
        if cause or position is not None:
            status = "different" if exact or cause else "not judged"
        yield Outcome(
            name=f"conversation turn {number}",
            status=status,
            prompt=question,
            expected=wanted,
            actual=turn.answer,
            position=position,
            cause=cause,
        )
        if status != "equal":
            return
