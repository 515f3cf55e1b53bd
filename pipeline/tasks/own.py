"""Puts the records of a task file to a model."""

from collections.abc import Sequence

from pipeline.runtime.runner import Sampling
from pipeline.tasks.answers import Answer
from pipeline.tasks.candidate import NEW_TOKENS, Candidate, Question
from pipeline.tasks.records import TaskRecord
from pipeline.text.chats import content_text


def answer_records(
    records: Sequence[TaskRecord], candidate: Candidate, max_new_tokens: int | None, label: str
) -> list[Answer]:
    written = [record for record in records if not record.choices]
    chosen = [record for record in records if record.choices]
    texts = dict(zip(map(id, written), _write(written, candidate, max_new_tokens or NEW_TOKENS, label), strict=True))
    texts |= zip(map(id, chosen), _choose(chosen, candidate, label), strict=True)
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
    ]


def _write(records: Sequence[TaskRecord], candidate: Candidate, new_tokens: int, label: str) -> list[str]:
    tokenizer = candidate.tokenizer.for_chat()
    questions = [Question(record.where, tokenizer.encode_chat(**record.chat.plain())) for record in records]
    rooms = (max(candidate.positions - len(question.ids), 1) for question in questions)
    samplings = [Sampling(max_new_tokens=min(new_tokens, room)) for room in rooms]
    answers = candidate.generate(questions, samplings, label)
    # An end token need not be a special one, which decoding would leave out.
    return [
        tokenizer.decode([token for token in answer if token not in candidate.runner.end_ids]) for answer in answers
    ]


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
