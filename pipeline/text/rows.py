"""The one reader of users' data, for calibration, evaluation, prompts and tasks."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline import machine
from pipeline.errors import InputError, UnsupportedError
from pipeline.text.chats import CHAT_KEYS
from pipeline.text.reading import JSON_SUFFIXES, data_suffix, json_records, numbered_lines, read_text
from pipeline.text.tables import table_rows, without_title

TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_KEYS = {"text", "turns", *CHAT_KEYS}
Row = tuple[str, Any]  # where it is, for errors, and a record or a text
Splitter = Callable[[Path, str], Iterator[Row]]
_UNREAD_SUFFIXES = (".zst", ".bz2", ".xz", ".zip", ".tar", ".arrow", ".xlsx", ".xls", ".ods")


def read_rows(
    path: Path, limit_mb: int, split: Splitter, shown: Path | None = None, column: str = "text"
) -> Iterator[Row]:
    """`split` makes rows of plain text. `shown` is the file's name in errors, if that is not `path`.

    A table's headings are on the line that has `column`, or another key of a record.
    """
    suffix = data_suffix(path)
    if suffix in _UNREAD_SUFFIXES:
        raise UnsupportedError(f"{path}: {suffix} files are not read.", "Save it as JSON Lines, CSV or Parquet.")
    if suffix == ".parquet":
        return _parquet_rows(path, limit_mb)
    text = read_text(path, limit_mb)
    if suffix in TABLE_SUFFIXES:
        return table_rows(shown or path, without_title(text, {column.lower(), *RECORD_KEYS}))
    return (json_records if suffix in JSON_SUFFIXES or _starts_with_record(text) else split)(shown or path, text)


def lines(path: Path, text: str) -> Iterator[Row]:
    return ((f"{path}, line {number}", line) for number, line in numbered_lines(text))


def paragraphs(path: Path, text: str) -> Iterator[Row]:
    for paragraph in re.finditer(r"(?m)^[^\S\n]*+\S.*+(?:\n[^\S\n]*+\S.*+)*+", text):
        yield str(path), re.sub(r"(?m)(?<![^\S\n])[^\S\n]++$", "", paragraph[0])


def is_empty(row: Any) -> bool:
    if isinstance(row, dict):
        return all(map(is_empty, row.values()))
    return row is None or row == [] or (isinstance(row, str) and not row.strip())


def _starts_with_record(text: str) -> bool:
    """JSON Lines under another name. A text that merely is JSON has none of a data set's keys."""
    with suppress(StopIteration, ValueError, RecursionError):
        first = json.loads(next(numbered_lines(text))[1])
        return isinstance(first, dict) and not first.keys().isdisjoint(RECORD_KEYS)
    return False


def _parquet_rows(path: Path, limit_mb: int) -> Iterator[Row]:
    """It is unpacked a group of rows at a time, so the limit is on each group."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UnsupportedError(f"Reading {path.name} needs pyarrow.", parquet_remedy()) from error
    try:
        file = pyarrow.parquet.ParquetFile(path)
        if any(file.metadata.row_group(group).total_byte_size > limit_mb << 20 for group in range(file.num_row_groups)):
            raise InputError(
                f"{path} unpacks to more than {limit_mb} MB, the limit for such a file.", "Use a part of it."
            )
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{path.name}, row {index}", row) for index, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a Parquet file: {error}", "Fetch or save it again.") from error


def parquet_remedy() -> str:
    return f"Run `{machine.install_command('datasets', 'pyarrow')}`."
