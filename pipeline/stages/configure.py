"""Composes and validates the config, writes each stage's spec, and says what changed."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pipeline.console import log
from pipeline.errors import ConfigError, EnginesmithError, InputError
from pipeline.experiments.lockfile import declared_stages, declared_targets
from pipeline.files import read_json, remove, write_json
from pipeline.goldens.approval import GOLDENS
from pipeline.graph import CACHED, DISPOSABLE, downstream, inlined
from pipeline.planning.inputs import EVERY_FILE, Inputs
from pipeline.planning.overlaps import refuse_files_in_outputs, refuse_settings_in_outputs
from pipeline.planning.params import config_files, settle_params
from pipeline.planning.pins import Pins
from pipeline.planning.plan import make_plan
from pipeline.planning.resources import Estimate, require_room
from pipeline.publishing import finish_replacing
from pipeline.sources.locations import home_root, locate
from pipeline.workspace import (
    CONF,
    INPUTS,
    MEMO,
    OVERRIDES,
    PARAMS,
    PIPELINE,
    RESOURCES,
    REVISIONS,
    TARGET_CONFIGS,
    UNNAMED,
    Workspace,
)

_SHOWN = 6
_LARGE_GB = 3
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
    for folder in locate(GOLDENS).glob("*/*"):
        finish_replacing(folder)
    targets = declared_targets()
    _check_declared(targets, settled.targets)
    warnings = [f"An override switches a limit off: {one}" for one in settled.overrides if one.endswith(_SWITCHING_OFF)]
    for workspace in targets:
        remove(workspace.refusal)
        try:
            _configure(workspace, settled.of(workspace.target), Pins(revisions, home_root() / MEMO), warnings)
        except EnginesmithError as error:
            if targets == [UNNAMED]:
                raise
            _refuse(workspace, error)


def _check_declared(targets: list[Workspace], configured: Collection[str]) -> None:
    """DVC has read dvc.yaml by now, so this run cannot gain a stage."""
    declared = [workspace.target for workspace in targets if workspace.target]
    for name in (name for name in configured if name not in declared):
        raise ConfigError(
            f"dvc.yaml has no stages for {TARGET_CONFIGS}/{name}.yaml.", f"Run `enginesmith target add {name}`."
        )
    for name in (name for name in declared if name not in configured):
        raise ConfigError(
            f"dvc.yaml has the target {name}, but there is no {TARGET_CONFIGS}/{name}.yaml.",
            f"Restore that file, or run `enginesmith target remove {name}`.",
        )


def _refuse(workspace: Workspace, error: EnginesmithError) -> None:
    """What this machine lacks for one target stops that target alone, at its first stage. Its specs stay."""
    problem = f"The target {workspace.name} cannot be built: {error.problem}"
    if isinstance(error, ConfigError):
        raise ConfigError(problem, error.remedy) from error
    log.warning("%s", EnginesmithError(problem, error.remedy))
    write_json(workspace.refusal, [problem, error.remedy])
    for path in (path for path in map(workspace.spec, CACHED) if not path.exists()):
        write_json(path, {})  # or else DVC would stop before the stage can tell why


def _configure(workspace: Workspace, params: dict[str, Any], pins: Pins, warnings: list[str]) -> None:
    try:
        refuse_settings_in_outputs(params, DISPOSABLE)
        plan = make_plan(params, CONF, pins, warnings=warnings, workspace=workspace)
    except ConfigError as error:
        raise _with_places(error, params) from error
    declared = list(CACHED) if workspace.target else declared_stages(PIPELINE)
    specs = {stage: spec.plain() for stage, spec in plan.specs_for(declared).items()}
    folders = pins.folders | {locate(plan.specs["report"].plain()["approved_folder"]): EVERY_FILE}
    refuse_files_in_outputs([*config_files(CONF), *folders, *pins.files], DISPOSABLE)
    stale = _stale_stages(workspace, specs, declared)
    require_room(plan.target, stale, workspace)
    write_json(REVISIONS, pins.revisions)
    for warning in plan.warnings:
        log.warning("%s", warning)
    recipe = plan.target.recipe
    group = f" in groups of {recipe.group_size}" if recipe.group_size else ""
    label = f"Target {workspace.target}" if workspace.target else "Target"
    log.info("%s: %s, %s%s, on %s", label, plan.name, recipe.format, group, plan.target.options.name)
    for stage, spec in specs.items():
        _write_spec(workspace.spec(stage), spec)
    write_json(workspace.path(RESOURCES), plan.target.config.resources.plain())
    Inputs.of(params, specs, pins.files, folders).write(workspace.path(INPUTS))
    needed = Estimate.of(plan.target, stale)
    if max(needed.disk_gb, needed.memory_gb, needed.gpu_gb) > _LARGE_GB:
        log.info("Unless it is cached, this needs about so many GB:\n%s", needed.table())


def _stale_stages(workspace: Workspace, specs: dict[str, dict[str, Any]], declared: list[str]) -> set[str]:
    """Those that will run, unless DVC's cache has their outputs."""
    changed = [name for name, spec in specs.items() if _old_spec(workspace.spec(name)) != spec]
    unmade = [name for name in specs if not all(workspace.path(path).exists() for path in CACHED[name].writes)]
    stale = (downstream(changed) | set(unmade)) & specs.keys()
    return stale.union(*(inlined(CACHED[name], declared) for name in stale))


def _old_spec(path: Path) -> Any:
    try:
        return read_json(path)
    except InputError:
        return None  # missing or damaged


def _write_spec(path: Path, spec: dict[str, Any]) -> None:
    old = _old_spec(path)
    write_json(path, spec)
    if old and old != spec:
        changes = _changes(old, spec, "")
        more = f", and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
        log.info("  %s changed: %s%s", path.stem, ", ".join(changes[:_SHOWN]), more)


def _changes(old: Any, new: Any, key: str) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        names = sorted(old | new, key=lambda name: name == "code")
        return [line for name in names for line in _changes(old.get(name), new.get(name), f"{key}.{name}")]
    if old == new:
        return []
    digest = ".code." in key or len(f"{old}{new}") > 70
    return [key[1:] if digest else f"{key[1:]} ({old} -> {new})"]


def _with_places(error: ConfigError, params: dict[str, Any]) -> ConfigError:
    """Put the file and line before each line of the error that starts with a key."""
    from pipeline.planning.composition import find_setting

    def placed(match: re.Match[str]) -> str:
        place = find_setting(CONF, match[0], params)
        return f"{place}: {match[0]}" if place else match[0]

    return ConfigError(re.sub(r"^\w+(\.\w+)*", placed, error.problem, flags=re.M), error.remedy)
