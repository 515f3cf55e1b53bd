"""CSV and TSV files with a line of headings, as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pipeline.errors import InputError
from pipeline.text.reading import data_suffix

_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_ANNOUNCEMENT = re.compile(r'"?sep=(.)"?(?=\n)')  # Excel's way to name the delimiter
_MOST_TITLE_LINES = 8


def without_title(text: str, headings: Collection[str]) -> str:
    """Blanks the lines above the first that has one of `headings` as a cell. The others keep their numbers."""
    lines = text.split("\n", _MOST_TITLE_LINES + 1)
    for number, line in enumerate(lines[: _MOST_TITLE_LINES + 1]):
        if any(cell.strip(' "').lower() in headings for cell in re.split(r"[,;\t|]", line)):
            kept = (above if _ANNOUNCEMENT.match(f"{above}\n") else "" for above in lines[:number])
            return "\n".join([*kept, *lines[number:]])
    return text


def table_rows(path: Path, text: str) -> Iterator[tuple[str, dict[str, str | None]]]:
    """(where, cells by heading) for each row that is not blank. Headings are in lower case; an empty cell is None."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    headings: list[str] = []
    for number, cells in _lines(path, text):
        where = f"{path}, line {number}"
        if not any(cell.strip() for cell in cells):
            continue
        if not headings:
            headings = [cell.strip().lower() for cell in cells]
            if len(set(filter(None, headings))) < len(list(filter(None, headings))):
                raise InputError(f"{where}: two columns have one heading.", "Rename one.")
        elif any(cell.strip() for cell in cells[len(headings) :]):
            raise InputError(f"{where}: there are more cells than headings.", "Quote the text.")
        else:
            filled = {heading: cell for heading, cell in zip(headings, cells, strict=False) if cell.strip()}
            yield where, {heading: filled.get(heading) for heading in headings if heading}


def _lines(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    if announced := _ANNOUNCEMENT.match(text):
        text = text[announced.end() :]
    header = next(re.finditer(r"\S.*", text), [""])[0]
    delimiter = announced[1] if announced else _delimiter(path, _QUOTED.sub("", header))
    if (
        delimiter == "\t"
        and "\t" in header
        and len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1
    ):
        # No cell spans lines. Many tools quote nothing in TSV, so a quote may simply begin a text.
        for number, line in enumerate(text.split("\n"), 1):
            yield number, [_unquoted(cell) for cell in line.split("\t")]
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a cell starts with a quote, and does not end with it.",
            "Put quotes round the whole cell, and double those inside it.",
        ) from error


def _delimiter(path: Path, header: str) -> str:
    commonest = max("\t" if data_suffix(path) == ".tsv" else ",;\t", key=header.count)
    return commonest if commonest in header else _NO_DELIMITER


def _unquoted(cell: str) -> str:
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell
