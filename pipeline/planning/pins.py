"""Pins every source to its content: hub repositories to a commit, local files to a hash."""

import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline import machine
from pipeline.errors import InputError, UnsupportedError
from pipeline.files import read_json, read_object, sha256, write_json
from pipeline.memo import remembered
from pipeline.planning.inputs import DATA_FILES
from pipeline.settings import CorpusSettings
from pipeline.sources.addresses import Address, hub_dataset, hub_model
from pipeline.sources.configs import model_config
from pipeline.sources.data_files import local_data_files
from pipeline.sources.fetching import repository_file
from pipeline.sources.licences import card_license
from pipeline.sources.locations import lengths_file, locate
from pipeline.sources.repository import ADAPTER_CONFIG, local_files, local_names, needed_files
from pipeline.sources.tensor_files import Listing, Stored, list_tensors
from pipeline.specs import Corpus, Repository
from pipeline.text.corpus import LIMIT_MB, dataset_files, file_documents
from pipeline.text.reading import check_size
from pipeline.text.rows import parquet_remedy


@dataclass(frozen=True)
class Pinned:
    repository: Repository
    config: dict[str, Any]  # config.json or adapter_config.json
    names: Collection[str]  # of all its files, needed or not
    tensors: Listing | None = None  # None on the hub, where they would have to be downloaded


class Pins:
    """`revisions` maps `repo@revision` to a commit; it is committed with a build, and grows as sources are pinned.

    `memo` is a folder of what can be found again: hashes of local files, and what the hub said of a commit.
    """

    def __init__(self, revisions: dict[str, str], memo: Path) -> None:
        self.revisions = revisions
        self.files: dict[Path, str] = {}  # each local file that was pinned, with its hash
        self.folders: dict[Path, str] = {}  # each local folder or pattern, with its kind as in `Inputs`
        self.memo = memo

    def repository(self, source: str, revision: str | None, stem: str) -> Pinned:
        """`stem` is `model` or `adapter_model`. A revision in `source` wins."""
        if address := hub_model(source):
            return self._on_hub(replace(address, revision=address.revision or revision), stem)
        folder = locate(source)
        self.folders[folder] = stem
        hashes: dict[str, str | None] = {name: self.file(folder / name) for name in local_files(folder, stem)}
        pinned = Repository(source=source, commit=None, license=card_license(folder), files=hashes)
        config = _config(hashes, lambda name: read_object(folder / name), stem)
        tensors = self.remember(["tensors", hashes], lambda: list_tensors(folder, stem))
        return Pinned(pinned, config, local_names(folder), {name: Stored(*one) for name, one in tensors.items()})

    def corpus(self, settings: CorpusSettings) -> Corpus:
        if (dataset := hub_dataset(settings.source)) is None:
            digest = self.data(settings.source)
            documents = (
                one for path in local_data_files(settings.source) for one in file_documents(path, settings.column)
            )
            if not self.remember([digest, settings.column], lambda: any(documents)):
                raise InputError(
                    f"{settings.source} holds no text under {settings.column!r}.", "Check the file and `column`."
                )
            return Corpus(settings=settings, sha256=digest)
        listing = self._listing(dataset, "dataset")
        names = dataset_files(dataset, listing["files"])
        if names[0].endswith(".parquet") and not machine.version("pyarrow"):
            raise UnsupportedError(f"Reading {settings.source} needs pyarrow.", parquet_remedy())
        return Corpus(settings=settings, commit=listing["commit"], files=tuple(names))

    def data(self, source: str) -> str:
        """The hashes of a file, or of the files of a folder or a pattern."""
        files = local_data_files(source)
        if files != [locate(source)]:
            self.folders[locate(source)] = DATA_FILES
        for path in files:
            if path.suffix.lower() != ".parquet":  # which is never held whole
                check_size(path, LIMIT_MB)
            elif not path.is_file():
                raise InputError(f"{path} does not exist.", "Check the path.")
        return "+".join(self.file(one) for path in files for one in (path, lengths_file(path)) if one)

    def file(self, path: Path) -> str:
        """SHA-256, read again only after a write. A file has one hash in a plan, even if it is being edited."""
        if path not in self.files:
            self.files[path] = remembered(sha256, path, self.memo)
        return self.files[path]

    def remember(self, key: list[Any], find: Callable[[], Any], *, lasting: Callable[[], bool] = lambda: True) -> Any:
        """What `find` gives, which must be JSON. It is kept if it is `lasting`: if it depends on `key` alone."""
        path = self.memo / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        with suppress(InputError):
            return read_json(path)
        if not lasting():
            return find()
        write_json(path, find())
        return read_json(path)

    def _on_hub(self, address: Address, stem: str) -> Pinned:
        listing = self._listing(address, "model")
        prefix = f"{address.path}/" if address.path else ""
        names = [name.removeprefix(prefix) for name in listing["files"] if name.startswith(prefix)]
        if prefix and not names:
            raise InputError(
                f"{address.repo} has no folder {address.path}.", "Check the name. For a local one, start with ./"
            )
        pinned = Repository(
            source=address.repo,
            commit=listing["commit"],
            license=listing["license"],
            files={},
            subfolder=address.path or None,
        )

        def read(name: str) -> Any:
            return self.remember([pinned.name, pinned.commit, name], lambda: read_object(repository_file(pinned, name)))

        needed = dict.fromkeys(needed_files(names, read, pinned.name, stem))
        return Pinned(replace(pinned, files=needed), _config(needed, read, stem), names)

    def _listing(self, address: Address, kind: str) -> dict[str, Any]:
        repo = address.repo
        revision = address.revision or "main"
        name = f"datasets/{repo}@{revision}" if kind == "dataset" else f"{repo}@{revision}"
        fresh = None if name in self.revisions else _hub().describe_repository(repo, revision, kind)
        commit = self.revisions.setdefault(name, fresh["commit"] if fresh else "")
        return self.remember(
            [kind, repo, commit],
            lambda: fresh or _hub().describe_repository(repo, commit, kind),
            lasting=lambda: not _hub().is_offline(),  # the cache may hold only some of the files
        )


def _config(names: Collection[str], read: Callable[[str], Any], stem: str) -> dict[str, Any]:
    return model_config(names, read) if stem == "model" else read(ADAPTER_CONFIG)


def _hub() -> Any:
    """Imported on first use: an unchanged run needs neither the client nor the network."""
    from pipeline.sources import hub

    return hub
