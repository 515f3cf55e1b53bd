"""Hashes of large files, remembered until the file is written again."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pipeline.files import write_json

T = TypeVar("T")
_WORTH_REMEMBERING = 1 << 16  # bytes


def identity(stat: os.stat_result) -> list[int]:
    """What any write changes. The change time catches a write that restores the size and the mtime."""
    return [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def remembered(hash_file: Callable[[Path], T], path: Path, memo: Path, smallest: int = _WORTH_REMEMBERING) -> T:
    """`hash_file(path)`. The folder `memo` serves one hash function, and may be damaged, deleted or read-only."""
    stat = path.stat()
    if stat.st_size < smallest:
        return hash_file(path)
    entry = memo / f"{hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError):
        known_identity, digest = json.loads(entry.read_bytes())
        if known_identity == identity(stat):
            return digest
    digest = hash_file(path)
    with suppress(OSError):
        write_json(entry, [identity(stat), digest])
    return digest
