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
from pipeline.files import write_text
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.projects.template import ci_workflow, template
from pipeline.publishing import filling
from pipeline.workspace import CONF, PARAMS, PIPELINE

_MAY_EXIST = {".git", ".venv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new folder, or one with only .git or .venv in it")
    parser.add_argument(
        "--ci", action="store_true", help="also write a GitHub workflow that pulls, builds and verifies"
    )


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    git(Path.cwd(), "--version")
    files = template() | (ci_workflow() if arguments.ci else {})
    names = [*files, str(PARAMS)]

    def occupied(name: str) -> InputError:
        problem = f"{folder} is not empty: it has {name}." if folder.is_dir() else f"{folder} is not a folder."
        return InputError(problem, "Name a new folder.")

    def commit_in_place() -> None:
        if not new_repository:
            _commit(folder, names)

    with filling(folder, occupied, beside=_MAY_EXIST, last=str(PIPELINE), then=commit_in_place) as scratch:
        # Only now: `filling` has taken out the repository of an `init` that was killed.
        new_repository = not _in_repository(folder)
        for name, content in files.items():
            write_text(scratch / name, content)
        write_text(scratch / PARAMS, dump_yaml(compose_params(scratch / CONF, [])[0]))
        if not os.path.lexists(folder / ".venv"):
            _write_launchers(scratch / ".venv/bin")
        if new_repository:
            git(scratch, "init", "--quiet")
            _commit(scratch, names)
    # A DVC from another environment could not find the presets.
    dvc = "dvc" if shutil.which("dvc") == str(Path(sys.executable).with_name("dvc")) else ".venv/bin/dvc"
    print(f"Made a project in {folder}. Choose a model in {CONF}/config.yaml, or build the default:")
    print(f"  cd {shlex.quote(str(folder))}\n  {dvc} repro")


def _in_repository(folder: Path) -> bool:
    """Whether a Git repository has this folder, which may not exist yet. One that ignores it does not count."""
    if (folder / ".git").exists():
        return True
    nearest = next(place for place in (folder.resolve(), *folder.resolve().parents) if place.is_dir())
    try:
        git(nearest, "rev-parse", "--show-toplevel")
    except InputError:
        return False
    with suppress(InputError):
        git(nearest, "check-ignore", str(folder.resolve() / PIPELINE))
        return False
    return True


def _commit(folder: Path, paths: list[str]) -> None:
    """Only these paths: whatever else is staged stays so."""
    try:
        git(folder, "add", "--force", "--", *paths)
        # An `init` that was killed may have got as far as the commit.
        if git(folder, "diff", "--cached", "--name-only", "--", *paths):
            message = "Start an Enginesmith project"
            git(folder, "commit", "--quiet", "--message", message, "--", *paths, environment=identity(folder))
    except BaseException:
        with suppress(InputError):
            git(folder, "reset", "--quiet", "--", *paths)
        raise


def _write_launchers(folder: Path) -> None:
    """dvc.yaml looks in .venv/bin first. These lead to the environment that runs this, whatever kind it is."""
    for name, arguments in (("python", ""), ("dvc", " -m dvc"), ("enginesmith", " -m pipeline")):
        write_text(folder / name, f'#!/bin/sh\nexec {shlex.quote(sys.executable)}{arguments} "$@"\n')
        (folder / name).chmod(0o755)
