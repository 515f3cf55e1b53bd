"""Paths that DVC would take with it when it deletes a stage's output, as it does before the stage runs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError, InputError
from pipeline.sources.locations import as_written, home_root, route


class _Outputs:
    def __init__(self, outputs: Sequence[Path]) -> None:
        # In an experiment's copy, a source may lie in the outputs of the user's own project.
        roots = {Path.cwd(), home_root().absolute()}
        self._by_place = {Path(os.path.realpath(root / output)): output for output in outputs for root in roots}

    def enclosing(self, path: Path) -> Path | None:
        """The output that `path` lies in or leads through, by whatever links."""
        folders = (folder for place in route(path) for folder in (place, *place.parents))
        return next(filter(None, map(self._by_place.get, folders)), None)


def refuse_settings_in_outputs(params: dict[str, Any], outputs: Sequence[Path]) -> None:
    """Every text in the settings counts, used by this build or not: DVC deletes the file either way."""
    deleted = _Outputs(outputs)
    for key, text in _texts(params, ""):
        if output := deleted.enclosing(Path(os.path.expanduser(text))):
            raise _refusal(f"{key} is {text}, which", output)


def refuse_files_in_outputs(files: Iterable[Path], outputs: Sequence[Path]) -> None:
    """For the files of a source folder, any of which may be a link."""
    deleted = _Outputs(outputs)
    for path in files:
        if output := deleted.enclosing(path):
            raise _refusal(f"The input {as_written(path)}", output)


def refuse_destination_in_outputs(folder: Path, outputs: Sequence[Path]) -> None:
    if output := _Outputs(outputs).enclosing(folder):
        raise InputError(
            f"{folder} is inside {output}. DVC deletes that whenever its stage runs.",
            "Use a folder outside artifacts/.",
        )


def _refusal(subject: str, output: Path) -> ConfigError:
    return ConfigError(
        f"{subject} is inside {output} or leads through it. DVC deletes that whenever its stage runs.",
        "Move the source out of artifacts/, such as to models/, and name it there.",
    )


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str) and value.isprintable():
        yield key, value
