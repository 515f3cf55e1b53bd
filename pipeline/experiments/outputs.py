"""Whether the outputs in the workspace have the content that `dvc.lock` records.

DVC cannot be asked. It trusts a file whose size and mtime are unchanged, and any read-only object in its cache. A write
through a hard link damages that object too, and DVC would restore the damaged bytes for ever.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pipeline.files import folder_files
from pipeline.memo import remembered

_FOLDER = ".dir"  # ends the hash of a folder


def differing(recorded: Mapping[str, str], memo: Path) -> list[str]:
    """Of the outputs that are present, those whose hash is not the `recorded` one."""
    return [name for name, digest in recorded.items() if Path(name).exists() and not _matches(Path(name), digest, memo)]


def distrust(name: str, digest: str) -> bool:
    """Make DVC read an output again, and drop its damaged objects from the cache. Returns whether there were any."""
    for path in folder_files(Path(name)).values() if Path(name).is_dir() else [Path(name)]:
        with suppress(OSError):
            os.utime(path)
    # Only DVC knows where its cache is, and it is slow to import.
    from dvc.repo import Repo

    with Repo() as repo:
        locate_object = repo.cache.local.oid_to_path
    own = Path(locate_object(digest))
    if _drop_if_damaged(own, digest):
        return True
    members = {entry["md5"] for entry in json.loads(own.read_bytes())} if own.suffix == _FOLDER and own.exists() else ()
    dropped = [member for member in members if _drop_if_damaged(Path(locate_object(member)), member)]
    return bool(dropped)


def _drop_if_damaged(cached: Path, digest: str) -> bool:
    damaged = cached.exists() and _md5(cached) != digest.removesuffix(_FOLDER)
    if damaged:
        cached.unlink(missing_ok=True)
    return damaged


def _matches(output: Path, digest: str, memo: Path) -> bool:
    try:
        if not output.is_dir():
            return remembered(_md5, output, memo) == digest
        hashes = {name: remembered(_md5, path, memo) for name, path in folder_files(output).items()}
    except FileNotFoundError:
        return False  # a run is replacing it
    return _folder_hash(hashes) == digest or _folder_hash(_not_ignored(output, hashes)) == digest


def _folder_hash(hashes: Mapping[str, str]) -> str:
    """As DVC 3 computes it."""
    listing = json.dumps([{"md5": hashes[name], "relpath": name} for name in sorted(hashes)])
    return hashlib.md5(listing.encode(), usedforsecurity=False).hexdigest() + _FOLDER


def _not_ignored(folder: Path, hashes: Mapping[str, str]) -> dict[str, str]:
    from dvc.repo import Repo

    with Repo() as repo:
        seen = set(repo.dvcignore.find(repo.fs, str(folder.absolute())))
    return {name: digest for name, digest in hashes.items() if str(folder.absolute() / name) in seen}


def _md5(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
