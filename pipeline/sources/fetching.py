"""Brings a pinned model or adapter into a folder, from the hub or from a local folder."""

import shutil
from pathlib import Path

from pipeline.console import track, working
from pipeline.errors import InputError
from pipeline.files import copy_files, sha256, write_json
from pipeline.sources.locations import locate
from pipeline.sources.origin import Origin
from pipeline.sources.repository import ORIGIN_FILE
from pipeline.specs import Repository


def fetch(repository: Repository, destination: Path, scratch: Path) -> None:
    """Hub files gather under `scratch`, which outlives a failure, so that the next try fetches only the rest."""
    names = list(repository.files)
    source = repository.source
    destination.mkdir(parents=True, exist_ok=True)
    if repository.commit:
        from pipeline.sources import hub

        gathered = scratch / repository.commit
        with working(f"Downloading {source} at {repository.commit[:10]}"):
            for name in track(names, "Downloading"):
                hub.download(source, repository.commit, name, gathered)
        for name in names:
            (gathered / name).rename(destination / name)
        shutil.rmtree(gathered)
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
