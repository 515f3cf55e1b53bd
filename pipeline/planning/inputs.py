"""The record of what a run's specs were made from, and whether the user's files still match it.

A spec holds the hash of an input, but its stage reads the file itself. So every stage is held to this record, and so is
`export`. It is committed with the specs, so it holds in a clone and in an applied experiment.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.errors import ArtifactError, InputError
from pipeline.files import folder_files, read_json, sha256, write_json
from pipeline.memo import remembered
from pipeline.sources.data_files import local_data_files
from pipeline.sources.locations import as_written, lengths_file, locate
from pipeline.sources.repository import needed_local_files

FORMAT_VERSION = 1
EVERY_FILE = "*"
DATA_FILES = "data"  # of a folder or a pattern
GONE = "is gone"


@dataclass(frozen=True)
class Change:
    path: Path
    how: str  # `has changed`, `is new` or `is gone`

    def __str__(self) -> str:
        return f"{as_written(self.path)} {self.how}"


@dataclass(frozen=True)
class Inputs:
    settings: dict[str, str]  # section of the config: digest
    files: dict[str, dict[str, Any]]  # path: its `sha256`, and the `stages` that read it
    folders: dict[str, dict[str, Any]]  # path: which files count (`kind`), and the `stages` that read them

    @classmethod
    def of(
        cls, params: dict[str, Any], specs: Mapping[str, Any], files: Mapping[Path, str], folders: Mapping[Path, str]
    ) -> Self:
        """`files` are the pinned ones, with their hashes. A folder's kind is one of those above, or a stem."""
        keys = {stage: json.dumps(spec, ensure_ascii=False) for stage, spec in specs.items()}

        def readers(*marks: str) -> list[str]:
            """A spec is its stage's whole key, so it mentions all that the stage reads."""
            return [stage for stage, key in keys.items() if any(mark in key for mark in marks)] or list(keys)

        def folder_readers(folder: Path) -> list[str]:
            own = [digest for path, digest in files.items() if path.is_relative_to(folder)]
            return readers(*own or [as_written(folder)])

        return cls(
            settings_digests(params),
            {as_written(path): {"sha256": digest, "stages": readers(digest)} for path, digest in files.items()},
            {as_written(path): {"kind": kind, "stages": folder_readers(path)} for path, kind in folders.items()},
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        """Empty if `configure` has not written one, as in a project that release 0.1.0 built."""
        if not path.exists():
            return cls({}, {}, {})
        try:
            record = read_json(path)
            return cls(record["settings"], record["files"], record["folders"])
        except (InputError, KeyError, TypeError) as error:
            raise ArtifactError(f"{path} is damaged.", "Run `dvc repro`.") from error

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})

    def paths(self, stage: str | None = None) -> list[Path]:
        """The files that `stage` reads, or else all."""
        return [locate(name) for name, _ in _read_by(self.files, stage)]

    def changes(self, memo: Path, stage: str | None = None) -> Iterator[Change]:
        """Among the files that `stage` reads, or else among all."""
        possible_additions: list[Path | None] = []
        for name, entry in _read_by(self.files, stage):
            path = locate(name)
            if not path.is_file():
                yield Change(path, GONE)
            elif remembered(sha256, path, memo) != entry["sha256"]:
                yield Change(path, "has changed")
            possible_additions.append(lengths_file(path))
        for name, entry in _read_by(self.folders, stage):
            possible_additions += _members(locate(name), entry["kind"])
        for addition in possible_additions:
            if addition and as_written(addition) not in self.files:
                yield Change(addition, "is new")


def settings_digests(params: Mapping[str, Any]) -> dict[str, str]:
    def digest(value: Any) -> str:
        # Through JSON first, which makes every key a string that can be sorted.
        canonical = json.dumps(json.loads(json.dumps(value, default=repr)), sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()[:16]

    return {str(section): digest(value) for section, value in params.items()}


def _read_by(entries: dict[str, dict[str, Any]], stage: str | None) -> list[tuple[str, dict[str, Any]]]:
    return [(name, entry) for name, entry in entries.items() if stage is None or stage in entry["stages"]]


def _members(folder: Path, kind: str) -> Collection[Path]:
    if kind == EVERY_FILE:
        return folder_files(folder).values()
    try:
        if kind == DATA_FILES:
            return local_data_files(str(folder))
        return [folder / name for name in needed_local_files(folder, kind)]
    except InputError:
        return []  # it lacks a pinned file, which is reported as such
