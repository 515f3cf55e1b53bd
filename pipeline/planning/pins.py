"""Pins every source to its content: hub repositories to a commit, local files to a hash."""

import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline import machine
from pipeline.errors import InputError, UnsupportedError
from pipeline.files import read_json, sha256, write_json
from pipeline.memo import remembered
from pipeline.settings import CorpusSettings
from pipeline.sources.configs import model_config
from pipeline.sources.locations import as_dataset, is_hub_id, locate
from pipeline.sources.repository import local_files, needed_files
from pipeline.specs import Corpus, Repository
from pipeline.text.corpus import LIMIT_MB, PARQUET_REMEDY, dataset_files, file_documents
from pipeline.text.reading import check_size


@dataclass(frozen=True)
class Pinned:
    repository: Repository
    config: dict[str, Any]  # config.json or adapter_config.json


class Pins:
    """`revisions` maps `repo@revision` to a commit; it is committed with a build, and grows as sources are pinned.

    `memo` is a folder of what can be found again: hashes of local files, and what the hub said of a commit.
    """

    def __init__(self, revisions: dict[str, str], memo: Path) -> None:
        self.revisions = revisions
        self.files: dict[Path, str] = {}  # each local file that was pinned, with its hash
        self.folders: dict[Path, str] = {}  # each local model or adapter, with the stem of its weights
        self.memo = memo

    def repository(self, source: str, revision: str | None, stem: str) -> Pinned:
        """`stem` is `model` or `adapter_model`. A hub id may end in `@revision`."""

        def config(names: Collection[str], read: Callable[[str], Any]) -> dict[str, Any]:
            return model_config(names, read) if stem == "model" else read("adapter_config.json")

        if not is_hub_id(source):
            folder = locate(source)
            self.folders[folder] = stem
            hashes: dict[str, str | None] = {name: self.file(folder / name) for name in local_files(folder, stem)}
            pinned = Repository(source=source, commit=None, license=_card_license(folder), files=hashes)
            return Pinned(pinned, config(hashes, lambda name: read_json(folder / name)))
        repo, _, own_revision = source.partition("@")
        listing = self._listing(repo, own_revision or revision or "main", "model")

        def read(name: str) -> Any:
            return self.remember(
                [repo, listing["commit"], name], lambda: _hub().fetch_json(repo, listing["commit"], name)
            )

        names = dict.fromkeys(needed_files(listing["files"], read, repo, stem))
        pinned = Repository(source=repo, commit=listing["commit"], license=listing["license"], files=names)
        return Pinned(pinned, config(names, read))

    def corpus(self, settings: CorpusSettings) -> Corpus:
        if (dataset := as_dataset(settings.source)) is None:
            path = locate(settings.source)
            check_size(path, LIMIT_MB)
            digest = self.file(path)
            self.remember([digest, settings.column], lambda: bool(next(file_documents(path, settings.column), None)))
            return Corpus(settings=settings, sha256=digest)
        listing = self._listing(dataset.repo, dataset.revision, "dataset")
        names = dataset_files(dataset, listing["files"])
        if names[0].endswith(".parquet") and not machine.version("pyarrow"):
            raise UnsupportedError(f"Reading {settings.source} needs pyarrow.", PARQUET_REMEDY)
        return Corpus(settings=settings, commit=listing["commit"], files=tuple(names))

    def file(self, path: Path) -> str:
        """SHA-256, read again only after a write. A file has one hash in a plan, even if it is being edited."""
        if path not in self.files:
            self.files[path] = remembered(sha256, path, self.memo)
        return self.files[path]

    def _listing(self, repo: str, revision: str, kind: str) -> dict[str, Any]:
        name = f"datasets/{repo}@{revision}" if kind == "dataset" else f"{repo}@{revision}"
        fresh = None if name in self.revisions else _hub().describe_repository(repo, revision, kind)
        commit = self.revisions.setdefault(name, fresh["commit"] if fresh else "")
        return self.remember([kind, repo, commit], lambda: fresh or _hub().describe_repository(repo, commit, kind))

    def remember(self, key: list[Any], find: Callable[[], Any]) -> Any:
        """What `find` gives, which must be JSON and depend on `key` alone."""
        path = self.memo / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        with suppress(InputError):
            return read_json(path)
        write_json(path, find())
        return read_json(path)


def _hub() -> Any:
    """Imported on first use: an unchanged run needs neither the client nor the network."""
    from pipeline.sources import hub

    return hub


def _card_license(folder: Path) -> str | None:
    card = folder / "README.md"
    text = card.read_text("utf-8-sig", "replace") if card.exists() else ""
    with suppress(yaml.YAMLError, AttributeError):  # a card without a header of settings
        licence = next(yaml.safe_load_all(text)).get("license") if text.startswith("---") else None
        return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)
    return None
