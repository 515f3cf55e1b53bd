"""Makes `.venv-tensorrt-llm`: from the pinned packages, or as a pointer to an install that exists."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pipeline.console import log, working
from pipeline.engines.base import Missing
from pipeline.engines.tensorrt_llm.client import COMMAND_VARIABLE, ENVIRONMENT, Worker, project_root
from pipeline.engines.tensorrt_llm.install import probe
from pipeline.errors import InputError, UnsupportedError
from pipeline.files import sha256, write_text
from pipeline.trtllm_setup.host import host_lacks

PINS = Path(__file__).with_name("pins")
_STAMP = "enginesmith.txt"  # says what an environment was made from
_POINTER = "an existing install\n"


def install(python: str, *, replace: bool, checks: bool) -> Path:
    folder = project_root() / ENVIRONMENT
    if checks:
        require_none(host_lacks(python, folder))
    install_pins(python, folder, "gpu.txt", replace=replace)
    if checks:
        _require_working([str(folder / "bin/python")])
    _warn_if_overridden()
    return folder


def adopt(existing: str, *, replace: bool, checks: bool) -> Path:
    """`existing` is a Python that has TensorRT-LLM, or a container command that ends with one."""
    folder = project_root() / ENVIRONMENT
    try:
        name, *arguments = shlex.split(existing)
    except ValueError as error:
        raise InputError(f"--existing {existing!r} is no command.", "Name a Python, and check the quotes.") from error
    # Stages run with another PATH, on which `python3` is Enginesmith's own.
    if not (program := shutil.which(os.path.expanduser(name))):
        raise InputError(f"{name} cannot be run.", "Give --existing the path of a Python that has TensorRT-LLM.")
    command = (os.path.abspath(program), *arguments)
    if Path(command[0]).parent.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{name} is in {folder} already.", "Stages use it as it is; nothing needs installing.")
    if checks:
        _require_working(command)
    _make_room(folder, _POINTER, replace)
    write_text(folder / _STAMP, _POINTER)
    write_text(folder / "bin/python", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    (folder / "bin/python").chmod(0o755)
    _warn_if_overridden()
    return folder


def install_pins(python: str, folder: Path, pins: str, *, replace: bool = False) -> None:
    """Into a new environment. One that was begun from the same pins is completed."""
    stamp = "".join(f"{path.name} {sha256(path)}\n" for path in sorted(PINS.iterdir())) + f"{python} {pins}\n"
    _make_room(folder, stamp, replace)
    write_text(folder / _STAMP, stamp)
    _run([python, "-m", "venv", str(folder)], "Making the environment")
    pip = [str(folder / "bin/python"), "-m", "pip", "--disable-pip-version-check"]
    _run([*pip, "install", "--requirement", str(PINS / pins)], "Installing the pinned packages")
    _run([*pip, "check"], "Checking that they fit together")


def require_none(missing: Sequence[Missing]) -> None:
    if missing:
        listed = "".join(f"\n  - {lack.problem}\n    {lack.remedy}" for lack in missing)
        raise UnsupportedError(f"This host is not ready for TensorRT-LLM, so nothing was downloaded:{listed}")


def _make_room(folder: Path, stamp: str, replace: bool) -> None:
    """Another environment is never installed over: CUDA 12's and CUDA 13's packages own the same files."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if replace and folder.is_dir() and not folder.is_symlink():
        shutil.rmtree(folder)
    elif replace:
        folder.unlink()
    elif not (folder / _STAMP).is_file() or (folder / _STAMP).read_bytes() != stamp.encode():
        raise InputError(f"{folder} holds another install.", "Move or delete it; `install --replace` deletes it.")


def _run(command: list[str], label: str) -> None:
    log.info("%s", label)
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    try:
        subprocess.run(command, env=environment, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnsupportedError(
            f"{label} failed: `{shlex.join(command)}`.", "Mend what it says above, and run this again; it resumes."
        ) from error


def _require_working(command: Sequence[str]) -> None:
    found = probe(tuple(command))
    if found.absence:
        raise UnsupportedError(
            f"TensorRT-LLM is not there: {found.absence}", "Name the Python that it is installed in."
        )
    with Worker(command, exactly=True) as worker, working(f"Importing TensorRT-LLM {found.version}"):
        worker.start("load", {})


def _warn_if_overridden() -> None:
    if os.environ.get(COMMAND_VARIABLE):
        log.warning("$%s is set, and is used in place of this install until you unset it.", COMMAND_VARIABLE)
