"""Puts the records of a task file to a model."""

from collections.abc import Callable, Sequence

from pipeline.errors import NoLogitsError
from pipeline.runtime.runner import Sampling
from pipeline.tasks.answers import Answer
from pipeline.tasks.candidate import NEW_TOKENS, Candidate, Question
from pipeline.tasks.records import TaskRecord
from pipeline.text.chats import content_text

OnUnscored = Callable[[str, str], None]  # is told what was left out for want of log-probabilities, and why


def answer_records(
    records: Sequence[TaskRecord],
    candidate: Candidate,
    max_new_tokens: int | None,
    label: str,
    on_unscored: OnUnscored | None = None,
) -> list[Answer]:
    written = [record for record in records if not record.choices]
    chosen = [record for record in records if record.choices]
    texts = dict(zip(map(id, written), _write(written, candidate, max_new_tokens or NEW_TOKENS, label), strict=True))
    try:
        texts |= zip(map(id, chosen), _choose(chosen, candidate, label), strict=True)
    except NoLogitsError as error:
        if not on_unscored:
            raise
        on_unscored(f"the {len(chosen)} records of {label} that have `choices`", error.problem)
    several_files = len({record.where.rpartition(", ")[0] for record in records}) > 1
    return [
        Answer(
            sample=record.where if several_files else record.where.rpartition(", ")[2],
            digest=record.digest,
            prompt=content_text(record.chat.messages[-1]),
            expected=record.expected,
            text=texts[id(record)],
            score=float(record.test(texts[id(record)])),
        )
        for record in records
        if id(record) in texts
    ]


def _write(records: Sequence[TaskRecord], candidate: Candidate, new_tokens: int, label: str) -> list[str]:
    tokenizer = candidate.tokenizer.for_chat()
    questions = [
        Question(record.where, tokenizer.encode_chat(**record.chat.plain()), record.chat) for record in records
    ]
    rooms = (max(candidate.positions - len(question.ids), 1) for question in questions)
    samplings = [Sampling(max_new_tokens=min(new_tokens, room)) for room in rooms]
    return candidate.write(questions, samplings, label)


def _choose(records: Sequence[TaskRecord], candidate: Candidate, label: str) -> list[str]:
    """The choice that is likeliest as the start of the assistant's answer."""
    tokenizer = candidate.tokenizer.for_chat()
    questions = []
    endings = []
    for record in records:
        text = tokenizer.render(**record.chat.plain())
        blank = " " if text.endswith((":", "]")) else ""  # as after `ASSISTANT:` and `[/INST]`
        questions += [Question(record.where, tokenizer.encode(text, special_tokens=False))] * len(record.choices)
        endings += [tokenizer.encode_within(blank + choice) for choice in record.choices]
    logprobs = iter(candidate.logprobs(questions, endings, label))
    totals = [{choice: next(logprobs).total for choice in record.choices} for record in records]
    return [max(total, key=total.__getitem__) for total in totals]
