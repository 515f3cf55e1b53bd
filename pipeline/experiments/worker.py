"""Runs one step of a sweep, on any node: `dvc repro` in a scratch copy of the project."""

import io
import os
import secrets
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from configobj import ConfigObj
from filelock import FileLock, Timeout

from pipeline.files import folder_files, write_text

WORK_DIR_VARIABLE = "ENGINESMITH_WORK_DIR"
REMOTE = "sweep"
# A process group that ends when its input closes, as it does if the worker is killed: no stage outlives its step.
_TETHERED = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


@dataclass(frozen=True, kw_only=True)
class WorkSite:
    """Where steps work, and how they share outputs: through the project's cache, or else through a remote."""

    root: Path  # the user's project, for files that Git does not track, on a node that sees it
    work_dir: Path | None  # None: the node's own choice
    cache: dict[str, Any]  # DVC's settings; without a `dir`, a node keeps its own under the work folder
    remote: dict[str, Any] | None
    push_weights: bool


@dataclass(frozen=True, kw_only=True)
class Job:
    site: WorkSite
    experiment: str
    stages: list[str]  # with all that they depend on; empty for the whole of dvc.yaml
    files: dict[str, str]  # written over the project's
    wanted: tuple[str, ...]  # files and folders to send back
    environment: dict[str, str | None] = field(default_factory=dict)  # None removes a variable


@dataclass(frozen=True)
class StepResult:
    ok: bool
    log: str
    files: dict[str, bytes] = field(default_factory=dict)


def run_job(job: Job, project: bytes) -> StepResult:
    """`project` is a tar archive."""
    site = job.site
    work = site.work_dir or Path(os.environ.get(WORK_DIR_VARIABLE) or Path.home() / ".cache/enginesmith")
    with _scratch(work) as scratch:
        copy = scratch / "project"
        with tarfile.open(fileobj=io.BytesIO(project)) as archive:
            archive.extractall(copy, filter="tar")
        for name, text in job.files.items():
            write_text(copy / name, text)
        _configure_dvc(copy, site, work.resolve())
        log = scratch / "log"
        environment = _environment(job, copy)
        pull = ["--pull"] if site.remote else []
        ok = _dvc(["repro", *pull, *job.stages], copy, environment, log)
        files = {name: path.read_bytes() for name, path in _wanted(copy, job.wanted).items()} if ok else {}
        if ok and site.remote:
            _allow_pushes(copy / "dvc.yaml", weights=site.push_weights)
            targets = ["--with-deps", *job.stages] if job.stages else []
            ok = _dvc(["push", "--run-cache", *targets], copy, environment, log)
        return StepResult(ok, log.read_text("utf-8", "replace") + ("" if ok else _library_logs(copy)), files)


@contextmanager
def _scratch(work: Path) -> Iterator[Path]:
    """A new folder, locked while in use. Those that killed workers left behind are removed first."""
    work.mkdir(parents=True, exist_ok=True)
    for lock in work.glob("step-*.lock"):
        with suppress(Timeout), FileLock(lock, timeout=0):
            _remove(lock)
    lock = work.resolve() / f"step-{secrets.token_hex(6)}.lock"
    with FileLock(lock):
        lock.with_suffix("").mkdir(mode=0o700)  # it will hold the remote's settings
        try:
            yield lock.with_suffix("")
        finally:
            _remove(lock)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)


def _configure_dvc(copy: Path, site: WorkSite, work: Path) -> None:
    """Not through DVC's own writer, which in 3.67 fails on a path that is not ASCII."""
    config = ConfigObj(str(copy / ".dvc/config.local"), encoding="utf-8")
    config["core"] = {"no_scm": True, "site_cache_dir": str(copy.with_name("site"))}
    config["cache"] = {"dir": str(work / "cache")} | site.cache
    if site.remote:
        config["core"]["remote"] = REMOTE
        config[f'remote "{REMOTE}"'] = site.remote
    config.write()


def _environment(job: Job, copy: Path) -> dict[str, str]:
    changes = job.environment | {
        "DVC_EXP_NAME": job.experiment,
        "DVC_ROOT": str(job.site.root if job.site.root.is_dir() else copy),
        "DVC_NO_ANALYTICS": "1",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
    }
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def _dvc(arguments: list[str], copy: Path, environment: dict[str, str], log: Path) -> bool:
    command = ["sh", "-c", _TETHERED, "sh", sys.executable, "-m", "dvc", *arguments]
    with (
        log.open("ab") as sink,
        subprocess.Popen(
            command, cwd=copy, env=environment, stdin=subprocess.PIPE, stdout=sink, stderr=sink, start_new_session=True
        ) as process,
    ):
        return process.wait() == 0


def _wanted(copy: Path, names: tuple[str, ...]) -> dict[str, Path]:
    inside = {f"{name}/{inner}": path for name in names for inner, path in folder_files(copy / name).items()}
    return inside | {name: copy / name for name in names if (copy / name).is_file()}


def _allow_pushes(path: Path, *, weights: bool) -> None:
    """DVC pushes no metric that is meant for Git, and without those another node would run their stage again."""
    pipeline = yaml.safe_load(path.read_bytes())
    for stage in pipeline["stages"].values():
        for options in _options(stage, "metrics", "plots"):
            options.pop("cache", None)
        for options in _options(stage, "outs") if weights else ():
            options.pop("push", None)
    path.write_text(yaml.safe_dump(pipeline, sort_keys=False))


def _options(stage: dict[str, Any], *kinds: str) -> list[dict[str, Any]]:
    outputs = (output for kind in kinds for output in stage.get(kind, ()) if isinstance(output, dict))
    return [options for output in outputs for options in output.values()]


def _library_logs(copy: Path) -> str:
    texts = {path.name: path.read_text("utf-8", "replace") for path in sorted(copy.glob("*/logs/*.log"))}
    return "".join(f"\n==> {name}\n{text}" for name, text in texts.items() if text)
