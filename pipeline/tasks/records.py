"""Reads a task file: JSON Lines, each with a question and one check."""

import difflib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.tasks.checks import KINDS, Test, answer_test, as_text
from pipeline.text.prompts import LIMIT_MB
from pipeline.text.reading import Message, as_messages, json_records, read_text

_QUESTIONS = ("prompt", "messages")
_CHECKS = (*KINDS, "choices")
_KEYS = (*_QUESTIONS, *_CHECKS, "gold")
_SHAPE = f"A record has `prompt` or `messages`, and one of `{'`, `'.join(KINDS)}`, or `choices` with `gold`."


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    where: str  # file and line
    digest: str
    messages: list[Message]
    expected: str  # for people
    test: Test  # of the answer, or of the choice that was made
    choices: tuple[str, ...] = ()


def read_records(path: Path, shown: Path | None = None) -> list[TaskRecord]:
    """Errors name the file as `shown`, if that is given."""
    records = [_record(where, value) for where, value in json_records(shown or path, read_text(path, LIMIT_MB))]
    if not records:
        raise InputError(f"{path} holds no records.", _SHAPE)
    return records


def _record(where: str, record: Any) -> TaskRecord:
    if not isinstance(record, dict):
        raise InputError(f"{where}: this is no JSON object.", _SHAPE)
    for key in record:
        if key not in _KEYS:
            close = difflib.get_close_matches(key.lower(), _KEYS, 1)
            raise InputError(
                f"{where}: {key!r} is not a known key" + (f"; did you mean {close[0]}?" if close else "."), _SHAPE
            )
    # A table that was saved as JSON Lines has every column in every record.
    record = {key: value for key, value in record.items() if value is not None}
    try:
        digest = hashlib.sha256(json.dumps(record, sort_keys=True, ensure_ascii=False).encode()).hexdigest()[:16]
    except UnicodeEncodeError as error:
        raise InputError(f"{where}: a text has half of a surrogate pair.", "Mend its \\u escape.") from error
    messages = _messages(where, record)
    check = _one_of(where, record, _CHECKS)
    if ("gold" in record) != (check == "choices"):
        raise InputError(f"{where}: `choices` and `gold` go together.", _SHAPE)
    if check == "choices":
        choices = _choices(where, record["choices"])
        gold = _gold(where, record["gold"], choices)
        return TaskRecord(
            where=where, digest=digest, messages=messages, expected=gold, test=gold.__eq__, choices=choices
        )
    value = record[check]
    expected = f"{check} {json.dumps(value, ensure_ascii=False)}"
    return TaskRecord(
        where=where, digest=digest, messages=messages, expected=expected, test=answer_test(where, check, value)
    )


def _one_of(where: str, record: dict[str, Any], keys: tuple[str, ...]) -> str:
    given = [key for key in keys if key in record]
    if len(given) != 1:
        found = f"both `{given[0]}` and `{given[1]}`" if given else f"none of `{'`, `'.join(keys)}`"
        raise InputError(f"{where}: the record has {found}.", _SHAPE)
    return given[0]


def _messages(where: str, record: dict[str, Any]) -> list[Message]:
    if _one_of(where, record, _QUESTIONS) == "prompt":
        return [{"role": "user", "content": as_text(where, "prompt", record["prompt"])}]
    messages = as_messages(where, record["messages"])
    if messages[-1]["role"] == "assistant":
        raise InputError(
            f"{where}: `messages` ends with the assistant's answer.", "Remove it, and put it in the check."
        )
    return messages


def _choices(where: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or len(value) < 2:
        raise InputError(f"{where}: `choices` is no list of two or more texts.", 'Write such as ["yes", "no"].')
    return tuple(as_text(where, "choices", choice).strip() for choice in value)


def _gold(where: str, gold: Any, choices: tuple[str, ...]) -> str:
    if type(gold) is int and 0 <= gold < len(choices):
        return choices[gold]
    if isinstance(gold, str) and gold.strip() in choices:
        return gold.strip()
    raise InputError(
        f"{where}: `gold` is {json.dumps(gold)[:60]}, which is none of the {len(choices)} choices.",
        "Give the right choice's index, from 0, or its text in quotes.",
    )
