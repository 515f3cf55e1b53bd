"""Checks and pins `tasks.sources`."""

import difflib
import os
import re
from pathlib import Path

from pipeline import machine
from pipeline.errors import ConfigError, InputError
from pipeline.planning.pins import Pins
from pipeline.settings import TaskSettings
from pipeline.sources.data_files import is_data, local_data_files
from pipeline.sources.locations import as_written, locate
from pipeline.specs import TaskSource, TaskSuite
from pipeline.tasks.harness_yaml import portable_yaml
from pipeline.tasks.layout import HARNESS, require_harness

_YAML_SUFFIXES = (".yaml", ".yml")


def pin_tasks(settings: TaskSettings, positions: int, pins: Pins) -> TaskSuite | None:
    """None if there are no tasks."""
    sources = tuple(_pin(source, pins) for source in settings.sources)
    names = [source.name for source in sources]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"tasks.sources has two tasks named {twice[0]}.", "Remove one, or rename its file.")
    max_new_tokens = None if settings.max_new_tokens == "auto" else settings.max_new_tokens
    suite = TaskSuite(sources=sources, limit=settings.limit, max_new_tokens=max_new_tokens, positions=positions)
    return suite if sources else None


def task_libraries(suite: TaskSuite) -> tuple[str, ...]:
    return ("jsonschema", HARNESS, "datasets") if any(one.kind != "file" for one in suite.sources) else ("jsonschema",)


def _pin(source: str, pins: Pins) -> TaskSource:
    path = locate(source)

    def pinned(files: dict[str, Path]) -> dict[str, tuple[str, str]]:
        return {name: (as_written(file), pins.file(file)) for name, file in files.items()}

    if path.suffix.lower() in _YAML_SUFFIXES:
        require_harness(source)
        portable = portable_yaml(path, pins.file)
        return TaskSource(kind="yaml", name=portable.name, yaml=portable.text, files=pinned(portable.files))
    if path.exists() or is_data(path.name) or not re.fullmatch(r"[^/*?]+", source):
        from pipeline.tasks.records import read_records

        files = local_data_files(source)
        for file in files:
            read_records(file)
        pins.data(source)
        top = Path(os.path.commonpath([file.absolute().parent for file in files]))
        name = Path(path.name.removesuffix(".gz")).stem if path.is_file() else top.name
        return TaskSource(
            kind="file", name=name, files=pinned({file.absolute().relative_to(top).as_posix(): file for file in files})
        )
    require_harness(source)
    known = pins.remember([HARNESS, machine.version(HARNESS)], _harness_names)
    if source not in known:
        close = difflib.get_close_matches(source, known, 3)
        raise InputError(
            f"tasks.sources has {source}, which is no task of lm-evaluation-harness.",
            f"Did you mean {' or '.join(close)}?" if close else "`enginesmith lm-eval ls tasks` lists them.",
        )
    return TaskSource(kind="name", name=source)


def _harness_names() -> list[str]:
    """It reads thousands of files for this."""
    from lm_eval.tasks import TaskManager

    return TaskManager().all_tasks
