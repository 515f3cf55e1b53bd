"""`enginesmith init DIR`: a new Git and DVC project, ready for `dvc repro`."""

import argparse
import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from pipeline.errors import InputError
from pipeline.experiments.git import git, identity
from pipeline.files import copy_files, folder_files, write_text
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.publishing import filling
from pipeline.workspace import CONF, PARAMS, shipped_project

# The wheel carries the same list; see pyproject.toml.
TEMPLATE = (
    "conf",
    "dvc.yaml",
    ".dvc/config",
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
    "artifacts/.gitignore",
    "artifacts/README.md",
    "requirements-tensorrt-llm.txt",
)
_MAY_EXIST = {".git", ".venv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new folder, or one with only .git or .venv in it")


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    git(Path.cwd(), "--version")
    names = _template_files()

    def occupied(name: str) -> InputError:
        problem = f"{folder} is not empty: it has {name}." if folder.is_dir() else f"{folder} is not a folder."
        return InputError(problem, "Name a new folder.")

    def commit_in_place() -> None:
        if not new_repository:
            _commit(folder, names)

    with filling(folder, occupied, beside=_MAY_EXIST, last="dvc.yaml", then=commit_in_place) as scratch:
        copy_files(shipped_project(), names, scratch)
        write_text(scratch / PARAMS, dump_yaml(compose_params(scratch / CONF, [])[0]))
        if not os.path.lexists(folder / ".venv"):
            _write_launchers(scratch / ".venv/bin")
        new_repository = not (folder / ".git").exists()
        if new_repository:
            _commit(scratch, names)
    dvc = "dvc" if shutil.which("dvc") else ".venv/bin/dvc"
    print(f"Made a project in {folder}. Choose a model in {CONF}/config.yaml, or build the default:")
    print(f"  cd {shlex.quote(str(folder))}\n  {dvc} repro")


def _template_files() -> list[str]:
    source = shipped_project()
    names = []
    for part in TEMPLATE:
        names += [f"{part}/{name}" for name in folder_files(source / part)] if (source / part).is_dir() else [part]
    return names


def _commit(folder: Path, names: list[str]) -> None:
    paths = [*names, str(PARAMS)]
    git(folder, "init", "--quiet")
    try:
        git(folder, "add", "--force", "--", *paths)
        # An `init` that was killed may have got as far as the commit.
        if git(folder, "diff", "--cached", "--name-only"):
            git(folder, "commit", "--quiet", "--message", "Start an Enginesmith project", environment=identity(folder))
    except BaseException:
        with suppress(InputError):
            git(folder, "reset", "--quiet", "--", *paths)
        raise


def _write_launchers(folder: Path) -> None:
    """dvc.yaml looks in .venv/bin first. These lead to the environment that runs this, whatever kind it is."""
    for name, arguments in (("python", ""), ("dvc", " -m dvc"), ("enginesmith", " -m pipeline")):
        write_text(folder / name, f'#!/bin/sh\nexec {shlex.quote(sys.executable)}{arguments} "$@"\n')
        (folder / name).chmod(0o755)
