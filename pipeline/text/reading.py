"""Text and JSON Lines files, as people save them."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from pipeline.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# What UTF-16 turns into when it is read as UTF-8, or in the wrong byte order.
_MISREAD = re.compile("[\x00-\x06].[\x00-\x06]|\u0a00", re.S)
_FILE_MARKS = dict.fromkeys(map(ord, "\ufeff\x1a"))  # of a file's start and end, which joining files leaves inside
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
# Almost any bytes are valid in one of these, so they are offered only for a file with a zero byte, which UTF-8 lacks.
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
Message = dict[str, str]


def check_size(path: Path, limit_mb: int) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file." if path.exists() else f"{path} does not exist.", "Check the path.")
    if (size := path.stat().st_size) > limit_mb << 20:
        raise InputError(
            f"{path} has {size >> 20} MB; the limit for such a file is {limit_mb} MB.", "Use a part of it."
        )


def decode(data: bytes, where: str) -> str:
    """UTF-8, UTF-16 or UTF-32. No legacy code page is guessed."""
    encodings = _ENCODINGS + _UNMARKED if 0 in data else _ENCODINGS
    found = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    text = str(found.best()) if found else None
    if text is None or _MISREAD.search(text):
        raise InputError(f"{where}: this is not UTF-8 text, nor UTF-16 with a byte order mark.", "Save it as UTF-8.")
    return text


def read_text(path: Path, limit_mb: int) -> str:
    """With any line ends, which come back as `\\n`."""
    check_size(path, limit_mb)
    text = re.sub(r"\r+\n|\r", "\n", decode(path.read_bytes(), str(path)))
    return text.translate(_FILE_MARKS)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    for number, line in enumerate(text.split("\n"), 1):
        if stripped := line.strip():
            yield number, stripped


def json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """(where, value) for each value of JSON Lines, even one spread over lines, or for each item of a JSON array."""
    decoder = json.JSONDecoder()
    blanks = re.compile(r"\s*")
    whole_file = (len(text) - len(text.lstrip()), len(text.rstrip()))
    position = 0
    line = 1
    while (start := blanks.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {line}: this is not JSON ({error.msg}, at line {error.lineno}).",
                "Write one JSON value a line, or name a plain text file .txt.",
            ) from error
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply.", "Mend the line.") from error
        is_whole_file = (start, position) == whole_file
        if is_whole_file and isinstance(value, list) and not all(isinstance(item, int) for item in value):
            yield from ((f"{path}, item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, position)


def as_messages(where: str, value: Any) -> list[Message]:
    valid = isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)
        for item in value
    )
    if not valid or not value:
        raise InputError(f"{where}: `messages` is not a conversation.", 'Write [{"role": "user", "content": "..."}].')
    return [{"role": item["role"], "content": item["content"]} for item in value]
