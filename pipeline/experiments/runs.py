"""A target's settings and results, as the workspace or a commit has them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.experiments.lockfile import Reader, declared_targets, read_workspace, unfinished_stage
from pipeline.files import write_text
from pipeline.planning.inputs import settings_digests
from pipeline.planning.nesting import dotted
from pipeline.planning.params import params_in_state
from pipeline.reporting.overview import overview_page
from pipeline.reporting.ranking import Results, Run
from pipeline.results import Quality, Speed, Verdict
from pipeline.workspace import INPUTS, OVERRIDES, OVERVIEW, QUALITY, SPEED, TASK_SCORES, VERDICT, Workspace


def target_run(workspace: Workspace, read: Reader) -> Run:
    """It has results only if they are all from the settings that it has."""
    state = read(str(OVERRIDES))
    settings = params_in_state(json.loads(state), workspace.target) if state else {}
    params = dotted(settings)
    run = Run(name=workspace.name, apply=f"dvc repro {workspace.stage('gate')}", params=params, results=None, status="")
    if stage := unfinished_stage(read, workspace.stage("report")):
        return replace(run, status=f"{stage} did not finish")
    # A target that `configure` refused keeps the specs of its earlier settings.
    inputs = json.loads(read(str(workspace.path(INPUTS))) or "{}")
    if inputs.get("settings") not in (None, settings_digests(settings)):
        return replace(run, status="it was not built with these settings")
    results = _results(workspace, read)
    return replace(run, results=results, status="passed" if results.passed else "failed")


def _results(workspace: Workspace, read: Reader) -> Results:
    def stored(path: Path) -> Any:
        return json.loads(read(workspace.path(path).as_posix()) or "{}")

    losses = Quality.parse(stored(QUALITY)).losses
    speed = Speed.parse(stored(SPEED))
    verdict = Verdict.parse(stored(VERDICT))
    first = next(iter(losses.values()), None)
    results = Results(
        passed=verdict.passed,
        reasons=list(verdict.reasons),
        kl=first.total.kl if first else None,
        kl_low=first.total.kl_low if first else None,
        kl_high=first.total.kl_high if first else None,
        top1=first.total.top1 if first else None,
        decode_tokens_per_s=speed.decode_tokens_per_s,
        prefill_tokens_per_s=speed.prefill_tokens_per_s,
        engine_mb=speed.engine_mb,
        peak_memory_mb=speed.peak_memory_mb,
        hardware=speed.hardware,
        tasks={task: score["engine"] for task, score in stored(TASK_SCORES).items()},
    )
    if 0 in losses:
        base = losses[None].total
        results = replace(results, adapter=0, base_kl=base.kl, base_top1=base.top1)
    return results


def present_runs() -> list[Run]:
    """Of each target in the workspace."""
    runs = []
    for workspace in declared_targets():
        run = target_run(workspace, read_workspace)
        if workspace.refusal.exists():
            run = replace(run, results=None, status="cannot be built here")
        elif not workspace.path(VERDICT).exists():
            run = replace(run, status="not built")
        runs.append(run)
    return runs


def write_overview() -> list[Run]:
    """Returns the runs that the page shows."""
    runs = present_runs()
    write_text(OVERVIEW, overview_page(runs))
    return runs
