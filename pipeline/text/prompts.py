"""Files of prompts, and of conversations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.text.reading import JSON_SUFFIXES, Message, as_messages, json_records, numbered_lines, read_text

LIMIT_MB = 64
TOKEN_SUFFIXES = (".csv", ".tsv", ".npy")


@dataclass(frozen=True)
class PromptEntry:
    """Exactly one of `text`, `messages` and `ids` is set."""

    where: str  # file and line, for errors
    text: str | None = None
    messages: list[Message] | None = None
    ids: list[int] | None = None


def read_prompts(path: Path, fill: int | None = None) -> list[PromptEntry]:
    """By extension: token rows (whose trailing `fill` is stripped), JSON Lines, or else one prompt a line."""
    suffix = path.suffix.lower()
    if suffix in TOKEN_SUFFIXES:
        from pipeline.text.token_files import read_token_rows

        entries = [PromptEntry(where, ids=ids) for where, ids in read_token_rows(path, fill)]
    elif suffix in JSON_SUFFIXES:
        entries = [_entry(where, value) for where, value in json_records(path, read_text(path, LIMIT_MB))]
    else:
        lines = numbered_lines(read_text(path, LIMIT_MB))
        entries = [PromptEntry(f"{path}, line {number}", text=line) for number, line in lines]
    if not entries:
        raise InputError(f"{path} holds no prompts.", "Write one prompt a line.")
    return entries


def read_turns(path: Path) -> list[str]:
    """Every user turn of a JSON Lines file whose records have `turns`, in order."""
    turns = [turn for where, value in json_records(path, read_text(path, LIMIT_MB)) for turn in _turns(where, value)]
    if not turns:
        raise InputError(f"{path} holds no turns.", 'Write lines such as {"turns": ["Hello", "And then?"]}.')
    return turns


def _turns(where: str, value: Any) -> list[str]:
    turns = value.get("turns") if isinstance(value, dict) else None
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) for turn in turns):
        raise InputError(f"{where}: there is no list of texts under `turns`.", 'Write {"turns": ["Hello", "Why?"]}.')
    if not all(turn.strip() for turn in turns):
        raise InputError(f"{where}: a turn is empty.", "Write something there, or remove it.")
    return turns


def _entry(where: str, value: Any) -> PromptEntry:
    if isinstance(value, dict):
        if "messages" in value:
            return PromptEntry(where, messages=as_messages(where, value["messages"]))
        if "turns" in value:
            return PromptEntry(where, text=_turns(where, value)[0])
        value = next((value[key] for key in ("prompt", "text", "input_ids") if key in value), None)
    if value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError(f"{where}: the prompt is empty.", "Write something there, or remove the line.")
    if isinstance(value, str):
        return PromptEntry(where, text=value)
    if isinstance(value, list) and all(type(item) is int for item in value):
        return PromptEntry(where, ids=value)
    raise InputError(
        f"{where}: there is no prompt.", "Give a text, or an object with `prompt`, `messages`, `turns` or `input_ids`."
    )
