"""From a sweep's arguments to its trials, and from those to steps that run each distinct stage once."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.engines.registry import engine
from pipeline.errors import EnginesmithError
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.planning.pins import Pins
from pipeline.planning.plan import Plan, make_plan
from pipeline.planning.resources import estimate
from pipeline.planning.sweeps import expand

# The stages before the benchmark and what each reads, as in dvc.yaml. `quantize` reads only the merged adapters.
INPUTS = {
    "download": (),
    "adapters": (),
    "quantize": ("download",),
    "reference": ("download", "adapters"),
    "build": ("quantize", "adapters"),
    "golden": ("build",),
    "evaluate": ("download", "adapters", "quantize", "build", "golden", "reference"),
}


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    overrides: tuple[str, ...]
    params: str  # its params.yaml
    plan: Plan

    @property
    def gpus(self) -> int:
        """For every one of its steps, since `configure` has to see the same devices each time."""
        options, specs = self.plan.target.options, self.plan.specs.values()
        computes = any("cuda" in (getattr(spec, "device", None), spec.hardware.get("torch_device")) for spec in specs)
        return max(engine(options.name).gpus(options), int(computes))

    @property
    def timed_on_cpu(self) -> bool:
        return engine(self.plan.target.options.name).gpus(self.plan.target.options) == 0


@dataclass(eq=False)
class Step:
    """Stages that the same trials share, run under the settings of the first. With no stages: a trial's last step."""

    trials: tuple[Trial, ...]
    stages: list[str] = field(default_factory=list)
    after: list["Step"] = field(default_factory=list)

    @property
    def last(self) -> bool:
        return not self.stages

    @property
    def label(self) -> str:
        owners = self.trials[0].name if len(self.trials) == 1 else f"{len(self.trials)} trials"
        return f"{', '.join(self.stages) or 'benchmark, report'} for {owners}"

    @property
    def memory_gb(self) -> float:
        return estimate(self.trials[0].plan, INPUTS).memory_gb


def plan_trials(
    arguments: Sequence[str], conf: Path, pins: Pins, *, baseline: str, prefix: str | None, check_machine: bool
) -> tuple[list[Trial], list[tuple[tuple[str, ...], str]]]:
    """The trials, and the overrides that are left out, each with the reason.

    A name ends in a digest of the commit and every cache key, so a trial is done if an experiment has its name.
    """
    combinations = expand(arguments, conf)
    varying = [len(set(column)) > 1 for column in zip(*combinations, strict=True)]
    trials: dict[str, Trial] = {}
    skipped = []
    for overrides in combinations:
        try:
            params = compose_params(conf, list(overrides))[0]
            plan = make_plan(params, conf, pins, check_machine=check_machine)
        except EnginesmithError as error:
            skipped.append((overrides, f"{error.problem} {error.remedy}".strip()))
            continue
        digest = _digest([baseline, {stage: spec.plain() for stage, spec in plan.specs.items()}])
        if digest in trials:
            skipped.append((overrides, f"It is the same build as {' '.join(trials[digest].overrides)}."))
            continue
        values = [text.partition("=")[2] for text, varies in zip(overrides, varying, strict=True) if varies]
        words = [prefix or "", *(value.rpartition("/")[2][:24] for value in values or [plan.target.recipe.format])]
        name = re.sub(r"\W+", "-", "-".join([*words, digest[:6]]), flags=re.ASCII).strip("-")
        trials[digest] = Trial(name, overrides, dump_yaml(params), plan)
    return list(trials.values()), skipped


def plan_steps(trials: Sequence[Trial]) -> list[Step]:
    """Each step comes after those that it waits for."""
    keys = {trial: _stage_keys(trial) for trial in trials}
    steps: dict[tuple[Trial, ...], Step] = {}
    makers: dict[str, Step] = {}
    for stage, inputs in INPUTS.items():
        for trial in trials:
            if (key := keys[trial][stage]) not in makers:
                sharers = tuple(other for other in trials if keys[other][stage] == key)
                step = makers[key] = steps.setdefault(sharers, Step(sharers))
                step.stages.append(stage)
                earlier = (makers[keys[trial][name]] for name in inputs)
                step.after = [other for other in dict.fromkeys([*step.after, *earlier]) if other is not step]
    lasts = [Step((trial,), after=[makers[keys[trial]["evaluate"]]]) for trial in trials]
    # Whatever a stage reads is shared by the same trials or by more.
    return sorted(steps.values(), key=lambda step: -len(step.trials)) + lasts


def _stage_keys(trial: Trial) -> dict[str, str]:
    specs, keys = {stage: trial.plan.specs[stage].plain() for stage in INPUTS}, dict[str, str]()
    for stage, inputs in INPUTS.items():
        # With a GPU in sight `auto` chooses it, which this machine's specs do not show if it has none.
        gpu = stage in ("quantize", "reference") and trial.gpus > 0
        merged = stage == "quantize" and specs["adapters"]["merged"]
        keys[stage] = _digest([stage, specs[stage], [keys[name] for name in inputs], gpu, merged])
    return keys


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
