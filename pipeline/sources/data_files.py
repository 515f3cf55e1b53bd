"""The files behind a source of data: one file, a folder, or a pattern."""

import glob
from fnmatch import fnmatch
from pathlib import Path

from pipeline.errors import InputError
from pipeline.files import folder_files
from pipeline.sources.locations import home_root, locate

_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_ABOUT_DATA = ("readme*", "license*", "notice*", "dataset_info*.json", "dataset_dict.json", "state.json")


def is_data(name: str) -> bool:
    """By its path in a folder or a repository."""
    path = Path(name.lower().removesuffix(".gz"))
    hidden = any(part.startswith(".") for part in path.parts)
    return path.suffix in _SUFFIXES and not hidden and not any(fnmatch(path.name, other) for other in _ABOUT_DATA)


def local_data_files(source: str) -> list[Path]:
    """In the order of their names. What exists is never taken for a pattern."""
    path = locate(source)
    if path.is_dir():
        files = [file for name, file in folder_files(path).items() if is_data(name)]
        if not files:
            raise InputError(f"{path} holds no data files.", f"Save the data there as {', '.join(_SUFFIXES)}.")
        return files
    if path.exists() or not glob.has_magic(source):
        return [path]
    for root in (Path(), home_root()):
        found = (root / name for name in sorted(glob.glob(str(path), root_dir=root, recursive=True)))
        if files := [file for file in found if file.is_file()]:
            return files
    raise InputError(f"No file matches {source}.", "Give a pattern from the project's root.")
