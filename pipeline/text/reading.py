"""Text and JSON Lines files, as people save them, gzipped or not."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from pipeline.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# What UTF-16 turns into when it is read as UTF-8, or in the wrong byte order.
_MISREAD = re.compile("[\x00-\x06].[\x00-\x06]|\u0a00", re.S)
_FILE_MARKS = re.compile("[\ufeff\x1a]")  # of a file's start and end, which joining files leaves inside
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
# Almost any bytes are valid in one of these, so they are offered only for a file with a zero byte, which UTF-8 lacks.
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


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
    text = decode(_gunzipped(path, limit_mb) if path.suffix.lower() == ".gz" else path.read_bytes(), str(path))
    if "\r" in text:
        text = re.sub(r"(?<!\r)\r+\n", "\n", text).replace("\r", "\n")
    return _FILE_MARKS.sub("", text)


def data_suffix(path: Path) -> str:
    """In lower case, and before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _gunzipped(path: Path, limit_mb: int) -> bytes:
    try:
        with gzip.open(path) as file:
            # Seeking unpacks it without keeping anything.
            if file.seek((limit_mb << 20) + 1) > limit_mb << 20:
                raise InputError(
                    f"{path} unpacks to more than {limit_mb} MB, the limit for such a file.", "Use a part of it."
                )
            file.rewind()
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged, or not gzipped: {error}.", "Fetch or save it again.") from error


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    number = 1
    position = 0
    for line in re.finditer(r"\S.*", text):
        number += text.count("\n", position, line.start())
        position = line.start()
        yield number, line[0].rstrip()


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
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"{path}, line {line}: the JSON is nested too deeply, or has a huge number.", "Mend the line."
            ) from error
        if _SURROGATE_ESCAPE.search(text, start, position):
            check_unicode(json.dumps(value, ensure_ascii=False), f"{path}, line {line}")
        is_whole_file = (start, position) == whole_file
        if is_whole_file and isinstance(value, list) and not all(isinstance(item, int) for item in value):
            yield from ((f"{path}, item {index}", item) for index, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, position)


def check_unicode(text: str, where: str) -> None:
    """A cut emoji in JSON, or an argument in another encoding, reaches Python as a surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise InputError(
            f"{where}: {near!a} ends in a surrogate, which is half of a character or a byte that is not UTF-8.",
            "Mend it, or remove it.",
        ) from error
