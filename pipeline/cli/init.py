"""`enginesmith init DIR`: a new Git and DVC project, ready for `dvc repro`."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from pipeline.errors import InputError
from pipeline.experiments.git import git, identity
from pipeline.files import copy_files, folder_files, write_text
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.stages.workspace import CONF, PARAMS, shipped_project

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
    if folder.exists() and (present := sorted({path.name for path in folder.iterdir()} - _MAY_EXIST)):
        raise InputError(f"{folder} is not empty: it has {present[0]}.", "Name a new folder.")
    git(Path.cwd(), "--version")
    names = _copy_template(folder)
    write_text(folder / PARAMS, dump_yaml(compose_params(folder / CONF, [])[0]))
    if not (folder / ".venv").exists():
        _write_launchers(folder / ".venv/bin")
    git(folder, "init", "--quiet")
    git(folder, "add", "--force", "--", *names, str(PARAMS))
    git(folder, "commit", "--quiet", "--message", "Start an Enginesmith project", environment=identity(folder))
    dvc = "dvc" if shutil.which("dvc") else ".venv/bin/dvc"
    print(f"Made a project in {folder}. Choose a model in {CONF}/config.yaml, or build the default:")
    print(f"  cd {shlex.quote(str(folder))}\n  {dvc} repro")


def _copy_template(folder: Path) -> list[str]:
    source = shipped_project()
    names = []
    for part in TEMPLATE:
        names += [f"{part}/{name}" for name in folder_files(source / part)] if (source / part).is_dir() else [part]
    copy_files(source, names, folder)
    return names


def _write_launchers(folder: Path) -> None:
    """dvc.yaml looks in .venv/bin first. These lead to the environment that runs this, whatever kind it is."""
    for name, arguments in (("python", ""), ("dvc", " -m dvc"), ("enginesmith", " -m pipeline")):
        write_text(folder / name, f'#!/bin/sh\nexec {shlex.quote(sys.executable)}{arguments} "$@"\n')
        (folder / name).chmod(0o755)
