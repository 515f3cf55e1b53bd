"""The stages, in order, with what each reads and writes. `python -m pipeline.graph` prints them as `dvc.yaml`.

A stage is the module of its name in `pipeline.stages`, whose `run` takes the stage's spec.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pipeline import workspace as paths
from pipeline.workspace import UNNAMED, Workspace


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Literal["outs", "metrics", "plots"] = "outs"
    options: dict[str, Any] = field(default_factory=dict)  # DVC's

    @property
    def cached(self) -> bool:
        """Otherwise it is for Git."""
        return self.options.get("cache", True)


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    spec: str | None = None  # its class in `pipeline.specs`. A stage that has none is never cached.
    reads: tuple[Path, ...]  # besides its spec
    outputs: tuple[Output, ...] = ()
    warm: bool = False  # it may import torch, and starts from a process that has done so

    @property
    def writes(self) -> tuple[Path, ...]:
        return tuple(output.path for output in self.outputs)

    def makes(self, path: Path) -> bool:
        return any(path.is_relative_to(own) for own in self.writes)


_IN_GIT = {"cache": False}
_TABLE = (
    Stage(name="configure", reads=(paths.CONF,), outputs=(Output(paths.SPECS, "outs", _IN_GIT | {"persist": True}),)),
    Stage(name="download", spec="DownloadSpec", reads=(), outputs=(Output(paths.MODEL, "outs", {"push": False}),)),
    Stage(name="adapters", spec="AdaptersSpec", reads=(), outputs=(Output(paths.ADAPTERS),)),
    Stage(
        name="tokenize",
        spec="TokenizeSpec",
        reads=(paths.MODEL, paths.ADAPTERS),
        outputs=(
            Output(paths.CALIBRATION_TOKENS),
            Output(paths.EVALUATION_TOKENS),
            Output(paths.ASSISTANT_MASK),
            Output(paths.TEXT_WARNINGS),
        ),
        warm=True,
    ),
    Stage(
        name="calibrate",
        spec="CalibrateSpec",
        reads=(paths.WEIGHTS, paths.MERGED_ADAPTERS, paths.CALIBRATION_TOKENS),
        outputs=(Output(paths.CALIBRATED),),
        warm=True,
    ),
    Stage(
        name="quantize",
        spec="QuantizeSpec",
        reads=(paths.MODEL, paths.MERGED_ADAPTERS, paths.CALIBRATED),
        outputs=(Output(paths.CHECKPOINT),),
        warm=True,
    ),
    Stage(
        name="record",
        spec="RecordSpec",
        reads=(paths.WEIGHTS, paths.ADAPTERS, paths.EVALUATION_TOKENS, paths.ASSISTANT_MASK),
        outputs=(Output(paths.RECORDING),),
        warm=True,
    ),
    Stage(
        name="reference",
        spec="ReferenceSpec",
        reads=(paths.MODEL, paths.ADAPTERS, paths.RECORDING),
        outputs=(Output(paths.REFERENCE),),
        warm=True,
    ),
    Stage(
        name="build",
        spec="BuildSpec",
        reads=(paths.CHECKPOINT, paths.ADAPTERS),
        outputs=(Output(paths.ENGINE),),
        warm=True,
    ),
    Stage(name="golden", spec="GoldenSpec", reads=(paths.ENGINE,), outputs=(Output(paths.GOLDEN),), warm=True),
    Stage(
        name="evaluate",
        spec="EvaluateSpec",
        reads=(paths.MODEL, paths.ADAPTERS, paths.CHECKPOINT, paths.ENGINE, paths.GOLDEN, paths.REFERENCE),
        outputs=(
            Output(paths.QUALITY, "metrics", _IN_GIT),
            Output(paths.KL_PLOT, "plots", _IN_GIT | {"x": "percentile", "y": "kl"}),
            Output(paths.LAYER_PLOT, "plots", _IN_GIT | {"template": "bar_horizontal_sorted", "x": "kl", "y": "layer"}),
        ),
        warm=True,
    ),
    Stage(
        name="task_reference",
        spec="TaskReferenceSpec",
        reads=(paths.MODEL, paths.ADAPTERS),
        outputs=(Output(paths.TASK_REFERENCE),),
    ),
    Stage(
        name="tasks",
        spec="TasksSpec",
        reads=(paths.ENGINE, paths.TASK_REFERENCE),
        outputs=(Output(paths.TASKS), Output(paths.TASK_SCORES, "metrics", _IN_GIT)),
    ),
    Stage(
        name="benchmark",
        spec="BenchmarkSpec",
        reads=(paths.ENGINE, paths.MODEL),
        outputs=(Output(paths.SPEED, "metrics", _IN_GIT),),
        warm=True,
    ),
    Stage(
        name="report",
        spec="ReportSpec",
        reads=(
            paths.ENGINE,
            paths.GOLDEN,
            paths.REFERENCE,
            paths.QUALITY,
            paths.TASKS,
            paths.SPEED,
            paths.KL_PLOT,
            paths.LAYER_PLOT,
            paths.TEXT_WARNINGS,
        ),
        outputs=(Output(paths.REPORT), Output(paths.VERDICT, "metrics", _IN_GIT)),
    ),
    Stage(name="gate", reads=(paths.VERDICT, paths.REPORT)),
)
STAGES = {stage.name: stage for stage in _TABLE}
CACHED = {stage.name: stage for stage in _TABLE if stage.spec}
# Only in a project with named targets. It reads the verdict of each. Its page is no output, since each gate renews it.
OVERVIEW_STAGE = Stage(name="overview", reads=(paths.VERDICT,))
# What DVC, or a stage, deletes without asking.
DISPOSABLE = (*(path for stage in CACHED.values() for path in stage.writes), paths.WORK, paths.TARGETS)

# DVC prints each stage's command, so the long part of it is in a script.
LAUNCHER = Path(".dvc/stage")
_SHORT_COMMAND = f"sh {LAUNCHER}"
_LONG_COMMAND = 'env PATH="$DVC_ROOT/.venv/bin:$PATH" python -m pipeline stage'
_PREAMBLE = """\
# `configure` writes each stage's whole cache key to artifacts/specs/; a stage depends on that and on its inputs.
params:
  - params.yaml

stages:
"""


def sources(stage: Stage) -> dict[str, list[Path]]:
    """What it reads, by the stage that makes it."""
    made = {name: [path for path in stage.reads if maker.makes(path)] for name, maker in CACHED.items()}
    return {name: read for name, read in made.items() if read}


def downstream(names: Collection[str]) -> set[str]:
    """These stages, and all that depend on them."""
    found = set(names)
    for stage in CACHED.values():
        if found & sources(stage).keys():
            found.add(stage.name)
    return found


def inlined(stage: Stage, declared: Collection[str]) -> dict[str, list[Path]]:
    """The stages that `stage` has to run itself if `dvc.yaml` has only those `declared`, and what it needs of each."""
    needed: dict[str, list[Path]] = {}
    for name, read in sources(stage).items():
        if name not in declared:
            needed |= inlined(STAGES[name], declared) | {name: read}
    return needed


def dvc_yaml(targets: Sequence[Workspace] = (UNNAMED,), *, launcher: bool = True) -> str:
    """DVC runs stages in this order. The gates are last, so a failed verdict stops no other target's build.

    A project of an earlier release has no `launcher`, and gets none: a new command would repeat every stage.
    """
    stages = [(STAGES["configure"], UNNAMED)]
    stages += [(stage, workspace) for workspace in targets for stage in CACHED.values()]
    if any(workspace.target for workspace in targets):
        verdicts = tuple(workspace.path(paths.VERDICT) for workspace in targets)
        stages.append((replace(OVERVIEW_STAGE, reads=verdicts), UNNAMED))
    stages += [(STAGES["gate"], workspace) for workspace in targets]
    command = _SHORT_COMMAND if launcher else _LONG_COMMAND
    return _PREAMBLE + "\n".join(_definition(stage, workspace, command) for stage, workspace in stages)


def _definition(stage: Stage, workspace: Workspace, command: str) -> str:
    choice = f" --target {workspace.target}" if workspace.target else ""
    lines = [f"cmd: {command} {stage.name}{choice}"]
    if stage.spec:
        reads = (paths.SPECS / f"{stage.name}.json", *stage.reads)
    else:
        reads = stage.reads
        lines.append("always_changed: true")
    lines += ["deps:", *(f"  - {workspace.path(path)}" for path in reads)]
    for kind in dict.fromkeys(output.kind for output in stage.outputs):
        lines += [f"{kind}:", *(f"  - {_entry(output, workspace)}" for output in stage.outputs if output.kind == kind)]
    return f"  {workspace.stage(stage.name)}:\n" + "".join(f"    {line}\n" for line in lines)


def _entry(output: Output, workspace: Workspace) -> str:
    path = workspace.path(output.path)
    options = ", ".join(f"{key}: {str(value).lower()}" for key, value in output.options.items())
    return f"{path}: {{{options}}}" if options else str(path)


if __name__ == "__main__":
    print(dvc_yaml(), end="")
