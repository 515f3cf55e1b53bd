"""Rows of token ids, in CSV or `.npy`, and prompt tables."""

import csv
import re
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.sources.locations import lengths_file
from pipeline.text.reading import check_size, numbered_lines, read_text

LIMIT_MB = 256
_ID = re.compile(r"-?\d{1,10}(\.0)?", re.ASCII)
_FORMS = "Write one prompt a row: as ids between commas, or as text under a first line with the heading `prompt`."
_INDEX_HEADINGS = ("", "id", "index", "row", "#")


def read_array(path: Path, limit_mb: int = LIMIT_MB) -> np.ndarray:
    check_size(path, limit_mb)
    try:
        array = np.load(path, allow_pickle=False, mmap_mode="r")
    except (ValueError, EOFError, OSError) as error:
        raise InputError(
            f"{path} is not a whole, plain .npy array. (Object arrays are pickles, which can run code.)",
            "Save one rectangular array with numpy.save, filling short rows with the end id; or use CSV.",
        ) from error
    if not isinstance(array, np.ndarray):
        raise InputError(f"{path} is an archive of arrays.", "Save one array with numpy.save.")
    return np.array(array)


def read_token_rows(path: Path, fill: int | None = None) -> list[tuple[str, list[int]]]:
    """(where, ids) for each row. Rows that are all of one length lose their trailing `fill`.

    An `inputId-*.npy` that has its `inputLength-*.npy` beside it is cut by those lengths instead.
    """
    if path.suffix.lower() != ".npy":
        rows = _csv_rows(path)
    else:
        array = read_array(path)
        if array.ndim not in (1, 2) or not np.issubdtype(array.dtype, np.integer):
            raise InputError(f"{path} is {array.dtype} {list(array.shape)}.", "Give integers as [rows, tokens].")
        rows = [(f"{path}, row {index}", row) for index, row in enumerate(np.atleast_2d(array).tolist(), 1)]
        if lengths := lengths_file(path):
            sizes = read_array(lengths).reshape(-1).tolist()
            if len(sizes) != len(rows) or not all(0 < size <= array.shape[-1] for size in sizes):
                raise InputError(f"{lengths} does not fit {path}.", "Give one length for each row, or remove it.")
            return [(where, ids[:size]) for (where, ids), size in zip(rows, sizes, strict=True)]
    if len({len(ids) for _, ids in rows}) == 1:
        rows = [(where, strip_fill(ids, fill)) for where, ids in rows]
    for where, ids in rows:
        if not ids:
            raise InputError(f"{where}: the prompt is empty, or nothing but fill.", "Remove the row.")
    if not rows:
        raise InputError(f"{path} holds no token rows.", _FORMS)
    return rows


def read_prompt_table(path: Path, hidden_size: int) -> np.ndarray:
    """float32 [tasks, virtual tokens, hidden]. A table of two dimensions is one task."""
    table = read_array(path)
    fits = table.ndim in (2, 3) and table.size and table.shape[-1] == hidden_size
    if not fits or not np.issubdtype(table.dtype, np.floating):
        raise InputError(
            f"{path} is {table.dtype} {list(table.shape)}.", f"Give floats as [tasks, virtual tokens, {hidden_size}]."
        )
    return table.astype(np.float32).reshape(-1, *table.shape[-2:])


def strip_fill(ids: list[int], fill: int | None) -> list[int]:
    end = len(ids)
    while end and ids[end - 1] == fill:
        end -= 1
    return ids[:end]


def _csv_rows(path: Path) -> list[tuple[str, list[int]]]:
    lines = [(number, line) for number, line in numbered_lines(read_text(path, LIMIT_MB)) if line.strip(',;|" \t')]
    delimiter = next((mark for mark in ";\t|," if any(mark in line for _, line in lines if _has_ids(line))), " ")
    rows: list[tuple[str, list[int]]] = []
    for number, line in lines:
        where = f"{path}, line {number}"
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error as error:
            raise InputError(f"{where}: {error}.", _FORMS) from error
        while not cells[-1]:
            cells.pop()
        if not rows and len(cells) > 1 and cells[0].lower() in _INDEX_HEADINGS:
            raise InputError(
                f"{where}: the first column is empty or an index, not token ids.", f"Remove that column. {_FORMS}"
            )
        if not rows and not _has_ids(line):
            continue  # a title or a header
        if number == lines[0][0] and len(cells) > 2 and cells == [str(column) for column in range(len(cells))]:
            raise InputError(
                f"{where}: 0, 1, 2 ... may be column numbers or token ids.",
                "Remove the line if it is a header; otherwise put a header above it.",
            )
        if (bad := next((cell for cell in cells if not _ID.fullmatch(cell)), None)) is not None:
            raise InputError(f"{where}: {bad!r} is not a token id.", "Write whole numbers, with no separators in them.")
        rows.append((where, [int(cell.removesuffix(".0")) for cell in cells]))
    return rows


def _has_ids(line: str) -> bool:
    """Whether half of a line's words or more are numbers, as in a row of ids and not in a title or a header."""
    words = re.findall(r'[^\s,;|"\'\[\]()]+', line)
    return 2 * sum(re.match(r"[-+]?\d", word) is not None for word in words) >= len(words)
