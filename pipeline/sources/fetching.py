"""Brings a pinned model or adapter into a folder, from the hub or from a local folder."""

import posixpath
from pathlib import Path

from pipeline.console import track, working
from pipeline.errors import InputError
from pipeline.files import copy_files, link_file, sha256, write_json
from pipeline.sources.locations import locate
from pipeline.sources.origin import Origin
from pipeline.sources.repository import ORIGIN_FILE
from pipeline.specs import Repository


def fetch(repository: Repository, destination: Path) -> None:
    """Hub files come through the hub client's cache, so that no project and no second try fetches them again."""
    names = list(repository.files)
    source = repository.source
    destination.mkdir(parents=True, exist_ok=True)
    if repository.commit:
        with working(f"Downloading {repository.name} at {repository.commit[:10]}"):
            for name in track(names, "Downloading"):
                cached = repository_file(repository, name)
                if name.endswith((".safetensors", ".bin")):
                    link_file(cached, destination / name)
                else:  # someone may edit it in place, which must not reach a cache that other programs read
                    copy_files(cached.parents[name.count("/")], [name], destination)
        source = repository.name
    else:
        folder = locate(source)
        with working(f"Copying {source}"):
            copy_files(folder, names, destination)
        for name, digest in repository.files.items():
            if sha256(destination / name) != digest:
                raise InputError(f"{folder / name} changed after `configure` read it.", "Run `dvc repro` again.")
        source = folder.resolve().name
    origin = Origin(source=source, commit=repository.commit, license=repository.license)
    write_json(destination / ORIGIN_FILE, origin.plain())


def repository_file(repository: Repository, name: str) -> Path:
    """Where one of its files can be read, before the repository is fetched."""
    if not repository.commit:
        return locate(repository.source) / name
    from pipeline.sources import hub

    return hub.cached_file(repository.source, repository.commit, posixpath.join(repository.subfolder or "", name))
