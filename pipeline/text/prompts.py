"""Files of prompts, and of conversations."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.sources.data_files import local_data_files
from pipeline.text.chats import CHAT_KEYS, TURN_KEYS, Chat, as_chat, content_text
from pipeline.text.reading import data_suffix, numbered_lines, read_text
from pipeline.text.rows import TABLE_SUFFIXES, is_empty, lines, read_rows
from pipeline.text.tables import without_title

LIMIT_MB = 64
TOKEN_SUFFIXES = (*TABLE_SUFFIXES, ".npy")
_HEADINGS = {"text", *CHAT_KEYS}
_KEYS = "`prompt`, `text`, `messages`, `conversations`, `instruction`, `turns` or `input_ids`"


@dataclass(frozen=True)
class PromptEntry:
    """Exactly one of `text`, `chat` and `ids` is set."""

    where: str  # file and line, for errors
    text: str | None = None
    chat: Chat | None = None
    ids: list[int] | None = None


def read_prompts(source: Path | str, fill: int | None = None) -> list[PromptEntry]:
    """Records, one prompt a line, or token rows, whose trailing `fill` is stripped. Empty rows are passed over."""
    entries = [entry for path in local_data_files(str(source)) for entry in _file_prompts(path, fill)]
    if not entries:
        raise InputError(f"{source} holds no prompts.", "Write one prompt a line.")
    return entries


def read_turns(source: Path | str) -> list[str]:
    """Every user turn of its records, in order."""
    rows = (row for path in local_data_files(str(source)) for row in read_rows(path, LIMIT_MB, lines))
    turns = [turn for where, value in rows if not is_empty(value) for turn in _turns(where, value)]
    if not turns:
        raise InputError(f"{source} holds no turns.", 'Write lines such as {"turns": ["Hello", "And then?"]}.')
    return turns


def _file_prompts(path: Path, fill: int | None) -> Iterator[PromptEntry]:
    if (suffix := data_suffix(path)) in TOKEN_SUFFIXES:
        from pipeline.text import token_files  # it imports NumPy, which an unchanged run can do without

        if suffix == ".npy" or not _has_texts(read_text(path, token_files.LIMIT_MB)):
            return (PromptEntry(where, ids=ids) for where, ids in token_files.read_token_rows(path, fill))
    entries = (_entry(where, value) for where, value in read_rows(path, LIMIT_MB, lines) if not is_empty(value))
    return (entry for entry in entries if entry)


def _has_texts(table: str) -> bool:
    """Whether a heading names prompts, and a row has more than numbers. Token rows may have that heading too."""
    rows = (
        line for _, line in numbered_lines(without_title(table, _HEADINGS)) if not line.lstrip('"').startswith("sep=")
    )
    named = not _HEADINGS.isdisjoint(re.findall(r"\w+", next(rows, "").lower()))
    return named and any(re.search(r"[^\W\d]", line) for line in rows)


def _turns(where: str, value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict) and "turns" not in value and (chat := as_chat(where, value)):
        return [content_text(message) for message in chat.messages if message["role"] == "user"]
    turns = value.get("turns") if isinstance(value, dict) else None
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) for turn in turns):
        raise InputError(f"{where}: there is no list of texts under `turns`.", 'Write {"turns": ["Hello", "Why?"]}.')
    if not all(turn.strip() for turn in turns):
        raise InputError(f"{where}: a turn is empty.", "Write something there, or remove it.")
    return turns


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _entry(where: str, value: Any) -> PromptEntry | None:
    if isinstance(value, dict):
        return _record_entry(where, value)
    if isinstance(value, str):
        return PromptEntry(where, text=value)
    if _is_ids(value):
        return PromptEntry(where, ids=value)
    if isinstance(value, list):
        return _record_entry(where, {"messages": value})
    raise InputError(f"{where}: there is no prompt.", f"Give a text, or an object with {_KEYS}.")


def _record_entry(where: str, record: dict[str, Any]) -> PromptEntry | None:
    keys = [key for key in (*TURN_KEYS, "turns", "prompt", "instruction", "text", "input_ids") if key in record]
    if not keys:
        raise InputError(f"{where}: there is no prompt; it has {', '.join(record)}.", f"Give it {_KEYS}.")
    key = next((key for key in keys if not is_empty(record[key])), None)
    if key is None:
        return None
    if key == "turns":
        return PromptEntry(where, text=_turns(where, record)[0])
    if key not in CHAT_KEYS or _is_ids(record[key]):
        return _entry(where, record[key])
    chat = as_chat(where, record, key)
    if chat is None or not (question := chat.unanswered()).messages:
        raise InputError(f"{where}: only the assistant speaks.", "Add the user's question.")
    text = content_text(question.messages[0])
    # A question that was given as a text follows `golden.chat_template`.
    as_text = key not in TURN_KEYS and isinstance(record[key], str) and question == Chat.asking(text)
    return PromptEntry(where, text=text) if as_text else PromptEntry(where, chat=question)
