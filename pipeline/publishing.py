"""Writes a folder that a user keeps, so that a command which is killed, fails or runs twice at once loses nothing.

The content is made in a hidden scratch folder on the destination's file system, and takes its place in one rename.
Where no rename can do that, the scratch folder records how far the command came, and the next one goes on from there.
"""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import InputError
from pipeline.files import folder_files, read_json, write_json

_INNER_SCRATCH = ".enginesmith.partial"
_LOCK = ".gitignore"  # it also hides the scratch folder from Git
_NEW = "new"
_READY = "ready"  # whole content that has begun to replace the destination's
_JOURNAL = "moving.json"  # the files that have begun to fill the destination
_PART_OF_A_VOLUME = "lost+found"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yield an empty folder, whose content replaces that of `destination` if the block succeeds."""
    destination = destination.resolve()
    if destination.exists() and not destination.is_dir():
        raise InputError(f"{destination} is not a folder.", "Move it away.")
    with _locked(_scratch_beside(destination)) as scratch:
        _finish_replacing(scratch, destination)
        with _new_folder(scratch) as new:
            yield new
            if not destination.exists():
                new.rename(destination)
            elif not _exchange(new, destination):
                new.rename(scratch / _READY)
                _finish_replacing(scratch, destination)


def finish_replacing(destination: Path) -> None:
    """Complete a file-by-file replacement of `destination` that was killed, if there is one."""
    destination = destination.resolve()
    if (_scratch_beside(destination) / _READY).exists():
        with _locked(_scratch_beside(destination)) as scratch:
            _finish_replacing(scratch, destination)


@contextmanager
def filling(
    destination: Path,
    occupied: Callable[[str], Exception],
    *,
    beside: Collection[str] = (),
    last: str,
    then: Callable[[], None] = lambda: None,
) -> Iterator[Path]:
    """Yield an empty folder, whose content goes into the new or empty `destination` if the block succeeds.

    `occupied` makes the error for an entry that is in the way; those named in `beside` are not. Where entries have to
    be moved one by one, `last` is the one without which the rest is of no use, and `then` is undone with them if it
    fails. `then` runs once all is in place.
    """
    destination = destination.resolve()
    if destination.exists() and not destination.is_dir():
        raise occupied(destination.name)
    allowed = {*beside, _INNER_SCRATCH, _PART_OF_A_VOLUME}

    def check_empty() -> None:
        if present := sorted(_names(destination) - allowed):
            raise occupied(present[0])

    if not (destination / _INNER_SCRATCH).exists():
        check_empty()
    in_one_step = _can_be_renamed_over(destination)
    with _locked(_scratch_beside(destination) if in_one_step else destination / _INNER_SCRATCH) as scratch:
        _undo_filling(scratch, destination, allowed)
        check_empty()
        with _new_folder(scratch) as new:
            yield new
            check_empty()
            if in_one_step:
                _rename_over(new, destination, occupied)
                then()
                return
            write_json(scratch / _JOURNAL, _listing(new, os.listdir(new)))
            try:
                for name in sorted(os.listdir(new), key=lambda name: name == last):
                    (new / name).rename(destination / name)
                then()
            except BaseException:
                _undo_filling(scratch, destination, allowed)
                raise
            (scratch / _JOURNAL).unlink()


def _scratch_beside(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.partial")


def _names(folder: Path) -> set[str]:
    return set(os.listdir(folder)) if folder.exists() else set()


@contextmanager
def _locked(scratch: Path) -> Iterator[Path]:
    """Wait to have `scratch` alone. It is removed afterwards, unless it holds work for the next command to finish."""
    while (descriptor := _acquire(scratch / _LOCK)) is None:
        pass
    try:
        os.pwrite(descriptor, b"*\n", 0)
        yield scratch
    finally:
        try:
            if not _names(scratch) & {_READY, _JOURNAL}:
                # The lock goes last: from then on the folder may be another command's.
                _remove(scratch, _names(scratch) - {_LOCK})
                (scratch / _LOCK).unlink()
                with suppress(OSError):
                    scratch.rmdir()
        finally:
            os.close(descriptor)


def _acquire(lock: Path) -> int | None:
    """A descriptor that holds the lock, or None if its last holder removed it in the meantime.

    Not `filelock`: this lock's file is also the folder's `.gitignore`, and is deleted with the folder while held.
    """
    lock.parent.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        lock.parent.mkdir()
    if lock.parent.is_symlink():
        raise InputError(f"{lock.parent} is a link, where a scratch folder is needed.", "Remove it.")
    try:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        return None
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), lock.stat()):
            return descriptor
    os.close(descriptor)
    return None


@contextmanager
def _new_folder(scratch: Path) -> Iterator[Path]:
    _remove(scratch, [_NEW])
    (scratch / _NEW).mkdir()
    try:
        yield scratch / _NEW
    finally:
        _remove(scratch, [_NEW])


def _remove(folder: Path, names: Collection[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. False on a mount point, NFS, an overlay's lower layer, or outside Linux."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0


def _finish_replacing(scratch: Path, destination: Path) -> None:
    """Copy file by file. This can be repeated after a kill, since the source stays whole until the end."""
    if not (scratch / _READY).exists():
        return
    files = folder_files(scratch / _READY)
    for name, source in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        partial = destination / _INNER_SCRATCH
        shutil.copyfile(source, partial)
        partial.replace(destination / name)
    for path in sorted(destination.rglob("*"), reverse=True):
        inner = path.relative_to(destination)
        if inner.parts[0] != _PART_OF_A_VOLUME and not (scratch / _READY / inner).exists():
            _remove(path.parent, [path.name])
    _remove(scratch, [_NEW])
    (scratch / _READY).rename(scratch / _NEW)


def _can_be_renamed_over(folder: Path) -> bool:
    """Not a volume, nor a folder that has content, belongs to someone else or is the one that the shell is in."""
    if not folder.exists():
        return True
    import psutil

    # `Path.is_mount` misses a folder that is bound from the same file system.
    mounted = folder.is_mount() or any(Path(disk.mountpoint) == folder for disk in psutil.disk_partitions(all=True))
    ours = folder.stat().st_uid == os.geteuid() and os.access(folder.parent, os.W_OK)
    return ours and not mounted and folder != Path.cwd() and not _names(folder)


def _rename_over(new: Path, destination: Path, occupied: Callable[[str], Exception]) -> None:
    if destination.exists():
        shutil.copymode(destination, new)
    try:
        new.rename(destination)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        raise occupied(min(_names(destination), default="")) from error


def _listing(folder: Path, names: Collection[str]) -> dict[str, list[int]]:
    """Each file at or below `names`, with what a rename keeps and a write changes."""
    paths = [path for name in names for path in (folder / name, *(folder / name).rglob("*")) if not path.is_dir()]
    return {path.relative_to(folder).as_posix(): [path.lstat().st_size, path.lstat().st_mtime_ns] for path in paths}


def _undo_filling(scratch: Path, destination: Path, allowed: Collection[str]) -> None:
    """Take out what an unfinished command moved in, unless anything has been added or changed since."""
    if not (scratch / _JOURNAL).exists():
        return
    moved = read_json(scratch / _JOURNAL)
    tops = {name.partition("/")[0] for name in moved}
    present = {name for name in _names(destination) if name in tops or name not in allowed}
    if present <= tops and all(moved.get(name) == state for name, state in _listing(destination, present).items()):
        _remove(destination, present)
    (scratch / _JOURNAL).unlink()
