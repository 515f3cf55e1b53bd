"""Where a path in the config leads."""

import os
from pathlib import Path

_LONGEST_ROUTE = 1000  # ends a loop of links


def home_root() -> Path:
    """The user's own project. In a `--temp` or queued experiment the working directory is only a copy of it."""
    return Path(os.environ.get("DVC_ROOT", "."))


def locate(path: str) -> Path:
    """An experiment's copy has only what Git tracks, so anything else is looked for in the user's project."""
    here = Path(path).expanduser()
    return here if here.exists() or not (home_root() / here).exists() else home_root() / here


def as_written(path: Path) -> str:
    """The reverse of `locate`: a name for `path` that holds in an experiment's copy and in a clone."""
    if path.is_absolute() and path.is_relative_to(home_root()):
        relative = path.relative_to(home_root()).as_posix()
        if os.path.realpath(locate(relative)) == os.path.realpath(path):
            return relative
    return path.as_posix()


def route(path: Path) -> list[Path]:
    """Every folder, link and file that the system passes on its way to `path`, each by its real parent."""
    places: list[Path] = []
    here = Path.cwd()
    ahead = list(path.parts)
    while ahead and len(places) < _LONGEST_ROUTE:
        part = ahead.pop(0)
        place = here.parent if part == ".." else here / part
        places.append(place)
        if os.path.islink(place):
            ahead[:0] = place.readlink().parts
        else:
            here = place
    return places


def lengths_file(rows: Path) -> Path | None:
    """The `inputLength-*.npy` beside an `inputId-*.npy`, if there is one."""
    lengths = rows.with_name(rows.name.replace("inputId", "inputLength"))
    return lengths if lengths != rows and lengths.suffix.lower() == ".npy" and lengths.exists() else None
