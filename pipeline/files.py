"""Hashes, canonical JSON, and writes that are whole or absent."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import InputError


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_files(folder: Path) -> dict[str, Path]:
    """Every file below `folder` by its relative POSIX name, sorted. Links to folders are followed."""
    return {path.relative_to(folder).as_posix(): path for path in _walk(folder, frozenset())}


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not folder.is_dir() or folder.resolve() in above or not os.access(folder, os.R_OK):
        return
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        else:
            yield from _walk(path, above | {folder.resolve()})


def read_json(path: Path) -> Any:
    """`Infinity` and `NaN`, which JSON lacks, come back as transformers 5 writes them."""
    try:
        return json.loads(path.read_bytes(), parse_constant=lambda name: {"__float__": name})
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.", "Check the path, or run `dvc repro` to build it.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.", "Mend the file, or fetch or build it again.") from error


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise InputError(f"{path} is no JSON object.", "Mend the file, or fetch or save it again.")
    return value


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step. An unchanged file keeps its mtime, so DVC does not hash it again."""
    data = text.encode()
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False, allow_nan=False) + "\n")


def copy_files(source: Path, names: list[str], destination: Path) -> None:
    """Copy content only: inputs are read-only links into the DVC cache, and their mode must not follow."""
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, destination / name)


def link_files(source: Path, destination: Path) -> None:
    for name, path in folder_files(source).items():
        link_file(path, destination / name)


def link_file(source: Path, destination: Path) -> None:
    """With no second copy, where the file system has hard links."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, destination)


def remove(path: Path) -> None:
    """A file or a folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def staged(destination: Path, scratch: Path) -> Iterator[Path]:
    """Yield the empty folder `scratch`, which replaces `destination` only if the block succeeds."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        shutil.rmtree(destination, ignore_errors=True)
        scratch.rename(destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
