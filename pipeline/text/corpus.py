"""Documents for calibration and evaluation, from files or a hub data set."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.sources.addresses import Address, hub_dataset
from pipeline.sources.data_files import is_data, local_data_files
from pipeline.specs import Corpus
from pipeline.text.chats import CHAT_KEYS, TURN_KEYS, Chat, as_chat
from pipeline.text.rows import is_empty, paragraphs, read_rows

LIMIT_MB = 1024
Document = str | Chat


def dataset_files(dataset: Address, names: list[str]) -> list[str]:
    """The files that the pattern selects; without a pattern, the training files, which must be of one subset."""
    data = [name for name in names if is_data(name)]
    if dataset.path:
        named = [name for name in names if fnmatchcase(name, dataset.path)]
        inside = [name for name in data if fnmatchcase(name, f"{dataset.path.rstrip('/')}/*")]
        chosen = [name for name in named if name in data] or inside or named
    else:
        chosen = [name for name in data if "train" in name] or data
    if not chosen or (not dataset.path and len({Path(name).parent for name in chosen}) > 1):
        found = "several subsets" if chosen else "no file of text, JSON, CSV or Parquet"
        raise InputError(
            f"{dataset.repo}: {dataset.path or 'the name alone'} selects {found}.",
            f"Add a path after the name, with * as a wildcard. It has, for example, {', '.join((data or names)[-3:])}.",
        )
    return chosen


def read_documents(corpus: Corpus) -> Iterator[Document]:
    """Lazily, so a data set's later files are never fetched."""
    source = corpus.settings.source
    column = corpus.settings.column
    if (dataset := hub_dataset(source)) is None:
        for path in local_data_files(source):
            yield from file_documents(path, column)
        return
    from pipeline.sources import hub

    assert corpus.commit is not None
    for name in corpus.files:
        yield from file_documents(hub.cached_file(dataset.repo, corpus.commit, name, "dataset"), column)


def file_documents(path: Path, column: str) -> Iterator[Document]:
    """A record is a document, and so is a paragraph of plain text. Empty ones are passed over."""
    for where, row in read_rows(path, LIMIT_MB, paragraphs, column=column):
        if not is_empty(row) and (document := _document(where, row, column)):
            yield document


def _document(where: str, row: Any, column: str) -> Document | None:
    if isinstance(row, str):
        return row
    record = row if isinstance(row, dict) else {"messages": row}
    key = column if column in record else next((key for key in record if key.lower() == column.lower()), None)
    if key and not is_empty(record[key]):
        if isinstance(record[key], str) and key not in TURN_KEYS:
            return record[key]
        if isinstance(record[key], str | list):
            return as_chat(where, record, key)
        raise InputError(f"{where}: {key!r} holds no text and no conversation.", "Set `column` beside `source`.")
    if key is None and record.keys().isdisjoint(CHAT_KEYS):
        raise InputError(
            f"{where}: there is no text under {column!r}; it has {', '.join(record)}.", "Set `column` beside `source`."
        )
    return as_chat(where, record) if key is None else None
