"""The workspace, commits and experiments, each with the results that are really its own."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.experiments.git import git, head_commit
from pipeline.experiments.lockfile import LOCK, Reader, read_workspace
from pipeline.experiments.runs import target_run
from pipeline.planning.nesting import dotted
from pipeline.reporting.ranking import Run
from pipeline.workspace import Workspace

_STATES = {"failed": "the run failed", "queued": "queued", "running": "running"}


def list_runs(target: Workspace, revisions: Sequence[str] = (), *, all_commits: bool = False) -> list[Run]:
    """Of the project in the working directory, and one of its targets. By default, those on HEAD."""
    head_commit(Path.cwd())
    options = ["--all-commits"] if all_commits else [f"--rev={revision}" for revision in revisions]
    shown = subprocess.run([sys.executable, "-m", "dvc", "exp", "show", "--json", *options], capture_output=True)
    if shown.returncode:
        raise InputError(f"`dvc exp show` failed: {shown.stderr.decode(errors='replace').strip()}")
    workspace, *commits = json.loads(shown.stdout)
    runs = [run for commit in commits for run in _runs_on(commit, target)]
    own = _run("workspace", "it is in the workspace now", workspace, read_workspace, target)
    repeats = any((run.params, run.results) == (own.params, own.results) for run in runs)
    return runs if repeats or read_workspace(LOCK) is None else [own, *runs]


def _runs_on(commit: dict[str, Any], target: Workspace) -> Iterator[Run]:
    if (read := _reader(commit["rev"]))(LOCK):
        short = commit["rev"][:7]
        yield _run(commit["name"] or short, f"dvc exp apply {short}", commit, read, target)
    for experiment in commit["experiments"] or ():
        tip = experiment["revs"][0]
        name = experiment["name"] or tip["rev"][:7]
        apply = f"dvc exp apply {shlex.quote(name)}"
        # DVC shows a failed or running experiment with whatever metrics it started from.
        if state := _STATES.get((experiment["executor"] or {}).get("state", "")):
            yield Run(name=name, apply=apply, params=_params(tip), results=None, status=state)
        else:
            yield _run(name, apply, tip, _reader(tip["rev"]), target)


def _reader(commit: str) -> Reader:
    def read(name: str) -> bytes | None:
        try:
            return git(Path.cwd(), "cat-file", "blob", f"{commit}:./{name}")
        except InputError:
            return None

    return read


def _params(shown: dict[str, Any]) -> dict[str, Any]:
    return dotted((shown["data"] or {}).get("params", {}).get("params.yaml", {}).get("data", {}))


def _run(name: str, apply: str, shown: dict[str, Any], read: Reader, target: Workspace) -> Run:
    run = replace(target_run(target, read), name=name, apply=apply)
    return run if target.target else replace(run, params=_params(shown))
