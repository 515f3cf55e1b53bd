"""From a sweep's arguments to its trials, and from those to steps that run each distinct stage once."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.engines.registry import engine, foreign_options
from pipeline.errors import EnginesmithError
from pipeline.experiments.lockfile import declared_stages
from pipeline.graph import CACHED, downstream, sources
from pipeline.planning.composition import Params, compose_params, dump_yaml
from pipeline.planning.params import TARGETS_KEY
from pipeline.planning.pins import Pins
from pipeline.planning.plan import Plan, make_plan
from pipeline.planning.resources import Estimate
from pipeline.planning.sweeps import expand
from pipeline.specs import TokenizeSpec
from pipeline.workspace import PIPELINE

_LAST_STAGES = downstream(["benchmark"])  # each trial is timed for itself
_SHARED = [name for name in CACHED if name not in _LAST_STAGES]


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    overrides: tuple[str, ...]
    params: str  # its params.yaml
    plan: Plan
    stages: Sequence[str] = tuple(CACHED)  # of its dvc.yaml

    @property
    def gpus(self) -> int:
        """For every one of its steps, since `configure` has to see the same devices each time."""
        options = self.plan.target.options
        loaded = (spec.loads() for spec in self.plan.specs.values())
        computes = any(original and original.device == "cuda" for original in loaded)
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
        return Estimate.of(self.trials[0].plan.target, _SHARED).memory_gb


def plan_trials(
    arguments: Sequence[str], conf: Path, pins: Pins, *, baseline: str, prefix: str | None, check_machine: bool
) -> tuple[list[Trial], list[tuple[tuple[str, ...], str]]]:
    """The trials, and the overrides that are left out, each with the reason.

    A name ends in a digest of the commit and every cache key, so a trial is done if an experiment has its name.
    """
    combinations = expand(arguments, conf)
    varying = {text for column in zip(*combinations, strict=True) if len(set(column)) > 1 for text in column}
    several_engines = any(text.startswith(("engine=", "recipe=")) for text in varying)
    trials: dict[str, Trial] = {}
    skipped = []
    for overrides in combinations:
        try:
            overrides, params = _composed(overrides, conf, several_engines=several_engines)
            own = {key: value for key, value in params.items() if key != TARGETS_KEY}
            plan = make_plan(own, conf, pins, check_machine=check_machine)
        except EnginesmithError as error:
            skipped.append((overrides, f"{error.problem} {error.remedy}".strip()))
            continue
        digest = _digest([baseline, {stage: spec.plain() for stage, spec in plan.specs.items()}])
        if digest in trials:
            if overrides != trials[digest].overrides:
                skipped.append((overrides, f"It is the same build as {' '.join(trials[digest].overrides)}."))
            continue
        values = [text.partition("=")[2] for text in overrides if text in varying]
        words = [prefix or "", *(value.rpartition("/")[2][:24] for value in values or [plan.target.recipe.format])]
        name = re.sub(r"\W+", "-", "-".join([*words, digest[:6]]), flags=re.ASCII).strip("-")
        trials[digest] = Trial(name, overrides, dump_yaml(params), plan, declared_stages(conf.parent / PIPELINE))
    return list(trials.values()), skipped


def _composed(overrides: tuple[str, ...], conf: Path, *, several_engines: bool) -> tuple[tuple[str, ...], Params]:
    """Where a sweep crosses engines, each trial gets only the options that its own engine has."""
    if not several_engines:
        return overrides, compose_params(conf, list(overrides))[0]
    options = {text: match[1] for text in overrides if (match := re.match(r"[+~]*engine\.(\w+)", text))}
    settings = compose_params(conf, [text for text in overrides if text not in options])[0]["engine"]
    foreign = foreign_options(dict.fromkeys(options.values()) | settings)
    kept = tuple(text for text in overrides if options.get(text) not in foreign)
    params = compose_params(conf, list(kept))[0]
    params["engine"] = {key: value for key, value in params["engine"].items() if key not in foreign}
    return kept, params


def plan_steps(trials: Sequence[Trial]) -> list[Step]:
    """Each step comes after those that it waits for."""
    steps: dict[tuple[Trial, ...], Step] = {}
    makers: dict[tuple[Trial, str], Step] = {}
    for stage in (name for name in _SHARED if name in trials[0].stages):
        keys = {trial: _key(trial, stage, CACHED[stage].writes) for trial in trials}
        for trial in trials:
            sharers = tuple(other for other in trials if keys[other] == keys[trial])
            step = makers[trial, stage] = steps.setdefault(sharers, Step(sharers))
            if trial is sharers[0]:
                step.stages.append(stage)
                earlier = (makers[trial, name] for name in _declared_sources(trial, stage))
                # A stage that reads only a part of an output may be shared more widely than its maker.
                # It then runs the maker by itself, as waiting could close a circle.
                wider = (other for other in earlier if set(other.trials) > set(sharers))
                step.after = list(dict.fromkeys([*step.after, *wider]))
    lasts = [Step((trial,), after=[step for step in steps.values() if trial in step.trials]) for trial in trials]
    return sorted(steps.values(), key=lambda step: -len(step.trials)) + lasts


def _declared_sources(trial: Trial, stage: str) -> list[str]:
    """The stages of its dvc.yaml on which `stage` depends, directly or not."""
    return [name for name in _SHARED if name != stage and name in trial.stages and stage in downstream([name])]


def _key(trial: Trial, stage: str, outputs: Sequence[Path]) -> str:
    """Two trials with the same key get the same `outputs` from this stage."""
    spec = trial.plan.specs[stage].only_for(outputs)
    inputs = {name: _key(trial, name, read) for name, read in sources(CACHED[stage]).items()}
    if isinstance(spec, TokenizeSpec) and not spec.adapter_tokenizer:
        del inputs["adapters"]
    # With a GPU in sight `auto` chooses it, which this machine's specs do not show if it has none.
    gpu = spec.loads() is not None and trial.gpus > 0
    return _digest([stage, spec.plain(), inputs, gpu])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
