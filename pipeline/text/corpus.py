"""Documents for calibration and evaluation, from a file or a hub data set."""

import csv
import gzip
import io
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pipeline.errors import InputError, UnsupportedError
from pipeline.sources.locations import Dataset, as_dataset, locate
from pipeline.specs import Corpus
from pipeline.text.reading import JSON_SUFFIXES, Message, as_messages, decode, json_records, read_text

LIMIT_MB = 1024
PARQUET_REMEDY = "Run `make install EXTRAS=datasets`, or `pip install pyarrow`."
Document = str | list[Message]
_DATA_SUFFIXES = (".parquet", ".csv", ".txt", ".jsonl", ".jsonl.gz", ".json.gz")


def dataset_files(dataset: Dataset, names: list[str]) -> list[str]:
    """The files that the pattern selects; without a pattern, the training files, which must be of one subset."""
    data = [name for name in names if name.lower().endswith(_DATA_SUFFIXES)]
    if dataset.pattern:
        patterns = (dataset.pattern, f"{dataset.pattern.rstrip('/')}/*")
        chosen = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
    else:
        chosen = [name for name in data if "train" in name] or data
    if not chosen or (not dataset.pattern and len({Path(name).parent for name in chosen}) > 1):
        found = "several subsets" if chosen else "no file"
        raise InputError(
            f"{dataset.repo}: {dataset.pattern or 'the name alone'} selects {found}.",
            f"Add a path after the name, with * as a wildcard. It has, for example, {', '.join((data or names)[:3])}.",
        )
    return chosen


def read_documents(corpus: Corpus) -> Iterator[Document]:
    """Lazily, so a data set's later files are never fetched."""
    source = corpus.settings.source
    column = corpus.settings.column
    if (dataset := as_dataset(source)) is None:
        yield from file_documents(locate(source), column)
        return
    from pipeline.sources import hub

    assert corpus.commit is not None
    for name in corpus.files:
        yield from file_documents(hub.cached_file(dataset.repo, corpus.commit, name, "dataset"), column)


def file_documents(path: Path, column: str) -> Iterator[Document]:
    """A record of JSON Lines, CSV or Parquet is a document, and so is a paragraph of plain text."""
    suffix = path.suffix.lower()
    records: Iterator[tuple[str, Any]]
    if suffix == ".parquet":
        records = _parquet_records(path)
    elif suffix in (".csv", ".tsv"):
        records = _csv_records(path)
    elif suffix == ".gz":
        records = _gzip_records(path)
    elif suffix in JSON_SUFFIXES:
        records = json_records(path, read_text(path, LIMIT_MB))
    else:
        paragraphs = re.finditer(r"(?m)(^.*\S.*\n?)+", read_text(path, LIMIT_MB))
        records = ((str(path), re.sub(r"[^\S\n]+\n", "\n", match[0]).rstrip()) for match in paragraphs)
    for where, record in records:
        if isinstance(record, dict) and column not in record and "messages" in record:
            yield as_messages(where, record["messages"])
            continue
        text = record.get(column) if isinstance(record, dict) else record
        if not isinstance(text, str):
            has = f"; it has {', '.join(record)}" if isinstance(record, dict) else ""
            raise InputError(f"{where}: there is no text under {column!r}{has}.", "Set `column` beside `source`.")
        if text.strip():
            yield text


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise UnsupportedError(f"Reading {path.name} needs pyarrow.", PARQUET_REMEDY) from error
    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{path.name}, row {index}", row) for index, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}", "Fetch or save it again.") from error


def _csv_records(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path, LIMIT_MB).lstrip("\n")
    csv.field_size_limit(LIMIT_MB << 20)
    rows = csv.DictReader(io.StringIO(text), delimiter=max(",;\t", key=text.partition("\n")[0].count))
    for row in rows:
        if None in row:
            raise InputError(f"{path}, line {rows.line_num}: there are more cells than headings.", "Quote the text.")
        yield f"{path}, line {rows.line_num}", row


def _gzip_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with gzip.open(path) as lines:
            for number, line in enumerate(lines, 1):
                where = f"{path}, line {number}"
                yield from ((where, value) for _, value in json_records(path, decode(line, where)))
    except (OSError, EOFError) as error:
        raise InputError(f"{path} is not gzipped JSON Lines: {error}", "Fetch or save it again.") from error
