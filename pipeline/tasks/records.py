"""Reads a task file, whose records each have a question and one check."""

import difflib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.tasks.checks import KINDS, Test, answer_test, as_text
from pipeline.text.chats import CHAT_KEYS, CONTEXT_KEYS, Chat, as_chat, decoded
from pipeline.text.prompts import LIMIT_MB
from pipeline.text.rows import is_empty, lines, read_rows

_CHECKS = (*KINDS, "choices")
_KEYS = (*CHAT_KEYS, *CONTEXT_KEYS, *_CHECKS, "gold")
_SHAPE = f"A record has `prompt` or `messages`, and one of `{'`, `'.join(KINDS)}`, or `choices` with `gold`."


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    where: str  # file and line
    digest: str
    chat: Chat
    expected: str  # for people
    test: Test  # of the answer, or of the choice that was made
    choices: tuple[str, ...] = ()


def read_records(path: Path, shown: Path | None = None) -> list[TaskRecord]:
    """Errors name the file as `shown`, if that is given."""
    records = [_record(where, row) for where, row in read_rows(path, LIMIT_MB, lines, shown) if not is_empty(row)]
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
    digest = hashlib.sha256(json.dumps(record, sort_keys=True, default=str).encode()).hexdigest()[:16]
    chat = _chat(where, record)
    check = _one_of(where, record, _CHECKS)
    if ("gold" in record) != (check == "choices"):
        raise InputError(f"{where}: `choices` and `gold` go together.", _SHAPE)
    if check == "choices":
        choices = _choices(where, decoded(where, "choices", record["choices"]))
        gold = _gold(where, record["gold"], choices)
        return TaskRecord(where=where, digest=digest, chat=chat, expected=gold, test=gold.__eq__, choices=choices)
    value = decoded(where, check, record[check]) if check == "json_schema" else record[check]
    expected = f"{check} {json.dumps(value, ensure_ascii=False)}"
    return TaskRecord(where=where, digest=digest, chat=chat, expected=expected, test=answer_test(where, check, value))


def _one_of(where: str, record: dict[str, Any], keys: tuple[str, ...]) -> str:
    given = [key for key in keys if key in record]
    if len(given) != 1:
        found = f"both `{given[0]}` and `{given[1]}`" if given else f"none of `{'`, `'.join(keys)}`"
        raise InputError(f"{where}: the record has {found}.", _SHAPE)
    return given[0]


def _chat(where: str, record: dict[str, Any]) -> Chat:
    key = _one_of(where, record, CHAT_KEYS)
    if not isinstance(record[key], list):
        record = record | {key: as_text(where, key, record[key])}
    chat = as_chat(where, record, key)
    if chat is None or chat != chat.unanswered():
        raise InputError(f"{where}: `{key}` ends with the assistant's answer.", "Remove it, and put it in the check.")
    return chat


def _choices(where: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or len(value) < 2:
        raise InputError(f"{where}: `choices` is no list of two or more texts.", 'Write such as ["yes", "no"].')
    return tuple(as_text(where, "choices", choice).strip() for choice in value)


def _gold(where: str, gold: Any, choices: tuple[str, ...]) -> str:
    if isinstance(gold, str) and gold.strip() in choices:
        return gold.strip()
    index = str(gold).strip().removesuffix(".0")  # pandas writes floats in a column that has gaps
    if index in map(str, range(len(choices))):
        return choices[int(index)]
    raise InputError(
        f"{where}: `gold` is {json.dumps(gold)[:60]}, which is none of the {len(choices)} choices.",
        "Give the right choice's index, from 0, or its text in quotes.",
    )
