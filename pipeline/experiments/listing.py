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
from pipeline.experiments.lockfile import LOCK, Reader, read_workspace, unfinished_stage
from pipeline.planning.composition import flatten
from pipeline.reporting.ranking import Results, Run
from pipeline.results import Quality, Speed, Verdict

_STATES = {"failed": "the run failed", "queued": "queued", "running": "running"}


def list_runs(metrics: Path, revisions: Sequence[str] = (), *, all_commits: bool = False) -> list[Run]:
    """Of the project in the working directory, whose metrics files are in `metrics`. By default, those on HEAD."""
    head_commit(Path.cwd())
    options = ["--all-commits"] if all_commits else [f"--rev={revision}" for revision in revisions]
    shown = subprocess.run([sys.executable, "-m", "dvc", "exp", "show", "--json", *options], capture_output=True)
    if shown.returncode:
        raise InputError(f"`dvc exp show` failed: {shown.stderr.decode(errors='replace').strip()}")
    workspace, *commits = json.loads(shown.stdout)
    runs = [run for commit in commits for run in _runs_on(commit, metrics)]
    own = _run("workspace", "it is in the workspace now", workspace, read_workspace, metrics)
    repeats = any((run.params, run.results) == (own.params, own.results) for run in runs)
    return runs if repeats or read_workspace(LOCK) is None else [own, *runs]


def _runs_on(commit: dict[str, Any], metrics: Path) -> Iterator[Run]:
    if (read := _reader(commit["rev"]))(LOCK):
        short = commit["rev"][:7]
        yield _run(commit["name"] or short, f"dvc exp apply {short}", commit, read, metrics)
    for experiment in commit["experiments"] or ():
        tip = experiment["revs"][0]
        name = experiment["name"] or tip["rev"][:7]
        apply = f"dvc exp apply {shlex.quote(name)}"
        # DVC shows a failed or running experiment with whatever metrics it started from.
        if state := _STATES.get((experiment["executor"] or {}).get("state", "")):
            yield Run(name=name, apply=apply, params=_params(tip), results=None, status=state)
        else:
            yield _run(name, apply, tip, _reader(tip["rev"]), metrics)


def _reader(commit: str) -> Reader:
    def read(name: str) -> bytes | None:
        try:
            return git(Path.cwd(), "cat-file", "blob", f"{commit}:./{name}")
        except InputError:
            return None

    return read


def _params(shown: dict[str, Any]) -> dict[str, Any]:
    params = (shown["data"] or {}).get("params", {}).get("params.yaml", {}).get("data", {})
    return {".".join(key): value for key, value in flatten(params).items()}


def _run(name: str, apply: str, shown: dict[str, Any], read: Reader, metrics: Path) -> Run:
    if stage := unfinished_stage(read):
        return Run(name=name, apply=apply, params=_params(shown), results=None, status=f"{stage} did not finish")

    def stored(part: str) -> Any:
        return json.loads(read(f"{metrics.as_posix()}/{part}.json") or b"")

    losses = Quality.parse(stored("quality")).losses
    speed = Speed.parse(stored("speed"))
    verdict = Verdict.parse(stored("verdict"))
    first = next(iter(losses.values()), None)
    results = Results(
        passed=verdict.passed,
        reasons=list(verdict.reasons),
        kl=first.total.kl if first else None,
        top1=first.total.top1 if first else None,
        decode_tokens_per_s=speed.decode_tokens_per_s,
        prefill_tokens_per_s=speed.prefill_tokens_per_s,
        engine_mb=speed.engine_mb,
        peak_memory_mb=speed.peak_memory_mb,
        hardware=speed.hardware,
        tasks={
            task: score["engine"]
            for task, score in json.loads(read(f"{metrics.as_posix()}/tasks.json") or "{}").items()
        },
    )
    if 0 in losses:
        base = losses[None].total
        results = replace(results, adapter=0, base_kl=base.kl, base_top1=base.top1)
    status = "passed" if results.passed else "failed"
    return Run(name=name, apply=apply, params=_params(shown), results=results, status=status)
