"""Composes and validates the config, writes each stage's spec, and says what changed."""

import os
import re
from typing import Any

from pipeline.console import log
from pipeline.errors import ConfigError, InputError
from pipeline.experiments.lockfile import declared_stages
from pipeline.files import read_json, write_json
from pipeline.goldens.approval import GOLDENS
from pipeline.graph import CACHED, DISPOSABLE, downstream, inlined
from pipeline.planning.inputs import EVERY_FILE, Inputs
from pipeline.planning.overlaps import refuse_files_in_outputs, refuse_settings_in_outputs
from pipeline.planning.params import config_files, settle_params
from pipeline.planning.pins import Pins
from pipeline.planning.plan import Plan, make_plan
from pipeline.planning.resources import estimate, shortages
from pipeline.publishing import finish_replacing
from pipeline.sources.locations import home_root, locate
from pipeline.workspace import ARTIFACTS, CONF, INPUTS, MEMO, OVERRIDES, PARAMS, PIPELINE, REVISIONS, SPECS

_SHOWN = 6
_LARGE_GB = 5
# Off is the default of these two, so only an override tells that the project had them on.
_SWITCHING_OFF = ("gate.min_speedup=null", "gate.require_approved=false")


def run() -> None:
    settled = settle_params(CONF, PARAMS, OVERRIDES, in_experiment="DVC_EXP_NAME" in os.environ)
    for override in settled.dropped:
        log.info("The override %s is dropped: conf/ has changed that setting.", override)
    if settled.rewritten:
        log.info("params.yaml now follows conf/ for %s.", ", ".join(settled.rewritten))
    if settled.overrides:
        log.info("Overrides in force: %s\n  To clear them: rm %s", " ".join(settled.overrides), OVERRIDES)
    revisions: dict[str, str] = {}
    for path in (home_root() / REVISIONS, REVISIONS):
        revisions |= read_json(path) if path.exists() else {}
    pins = Pins(revisions, home_root() / MEMO)
    for folder in locate(GOLDENS).glob("*/*"):
        finish_replacing(folder)
    try:
        refuse_settings_in_outputs(settled.params, DISPOSABLE)
        off = [f"An override switches a limit off: {one}" for one in settled.overrides if one in _SWITCHING_OFF]
        plan = make_plan(settled.params, CONF, pins, warnings=off)
    except ConfigError as error:
        raise _with_places(error, settled.params) from error
    declared = declared_stages(PIPELINE)
    specs = {stage: spec.plain() for stage, spec in plan.specs_for(declared).items()}
    folders = pins.folders | {locate(plan.specs["report"].plain()["approved_folder"]): EVERY_FILE}
    refuse_files_in_outputs([*config_files(CONF), *folders, *pins.files], DISPOSABLE)
    write_json(REVISIONS, revisions)
    for warning in plan.warnings:
        log.warning("%s", warning)
    if plan.evaluates_on_calibration_text:
        log.warning("quantize.calib.source and evaluate.source start with the same text, so the KL will look too good.")
    recipe = plan.target.recipe
    group = f" in groups of {recipe.group_size}" if recipe.group_size else ""
    log.info("Target: %s, %s%s, on %s", plan.name, recipe.format, group, plan.target.options.name)
    changed = [stage for stage, spec in specs.items() if _write_spec(stage, spec)]
    Inputs.of(settled.params, specs, pins.files, folders).write(INPUTS)
    if changed:
        _check_resources(plan, changed, declared)


def _write_spec(stage: str, spec: dict[str, Any]) -> bool:
    path = SPECS / f"{stage}.json"
    try:
        old = read_json(path)
    except InputError:
        old = None  # missing or damaged
    write_json(path, spec)
    if old is not None and old != spec:
        changes = _changes(old, spec, "")
        more = f", and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
        log.info("  %s changed: %s%s", stage, ", ".join(changes[:_SHOWN]), more)
    return old != spec


def _changes(old: Any, new: Any, key: str) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        names = sorted(old | new, key=lambda name: name == "code")
        return [line for name in names for line in _changes(old.get(name), new.get(name), f"{key}.{name}")]
    if old == new:
        return []
    digest = ".code." in key or len(f"{old}{new}") > 70
    return [key[1:] if digest else f"{key[1:]} ({old} -> {new})"]


def _check_resources(plan: Plan, changed: list[str], declared: list[str]) -> None:
    inside = (other for name in changed for other in inlined(CACHED[name], declared))
    needed = estimate(plan, downstream({*changed, *inside}))
    if max(needed.disk_gb, needed.memory_gb, needed.gpu_gb) > _LARGE_GB:
        gpu = f", {needed.gpu_gb:.0f} GB of GPU memory" if needed.gpu_gb else ""
        log.info(
            "Unless it is cached, this needs about %.0f GB of disk, %.0f GB of memory%s.",
            needed.disk_gb,
            needed.memory_gb,
            gpu,
        )
    for shortage in shortages(needed, ARTIFACTS):
        log.warning("%s", shortage)


def _with_places(error: ConfigError, params: dict[str, Any]) -> ConfigError:
    """Put the file and line before each line of the error that starts with a key."""
    from pipeline.planning.composition import find_setting

    def placed(match: re.Match[str]) -> str:
        place = find_setting(CONF, match[0], params)
        return f"{place}: {match[0]}" if place else match[0]

    return ConfigError(re.sub(r"^\w+(\.\w+)*", placed, error.problem, flags=re.M), error.remedy)
