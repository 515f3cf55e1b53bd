"""Brings `params.yaml` up to date with `conf/`, keeping the overrides of an applied experiment."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.console import log
from pipeline.errors import ConfigError, InputError
from pipeline.files import folder_files, read_json, sha256, write_json, write_text
from pipeline.planning.presets import SEARCH_PATH, packaged_files
from pipeline.sources.locations import home_root
from pipeline.workspace import TARGET_CONFIGS

if TYPE_CHECKING:
    from pipeline.planning.overrides import Composer

STATE_VERSION = 1
TARGETS_KEY = "targets"  # of the config: further changes to named targets, as an experiment makes them
# How a config reaches past its own files: the environment, Hydra's search path, or `..` in a defaults list.
_ONLY_OURS = rb": \[pkg://pipeline\.conf\]|:\s+- pkg://pipeline\.conf\n(?!\s*[-#])"  # in either of YAML's styles
_OUTSIDE = re.compile(rb"\$\{oc\.|searchpath(?!%s)|^\s*(-|defaults:).*\.\./" % _ONLY_OURS, re.M)


@dataclass(frozen=True)
class ResolvedParams:
    params: dict[str, Any]
    overrides: list[str]  # in force, as one would type them after -S
    dropped: list[str]  # ended by an edit under conf/
    rewritten: list[str]  # keys that params.yaml had otherwise, when there was no record of which side had changed
    targets: dict[str, dict[str, Any]]  # the whole settings of each named target

    def of(self, target: str | None) -> dict[str, Any]:
        return _of_target(self.params, self.targets, target)


def settle_params(conf: Path, params_file: Path, state_file: Path, *, in_experiment: bool) -> ResolvedParams:
    """In an experiment DVC has just composed `params.yaml`, and it is the truth. Otherwise `conf/` is."""
    state = _read_state(state_file)
    # Taken before composing, so that an edit in between is seen by the next run.
    digests = _sources(conf, params_file)
    if state and state["files"] == digests and not _looks_outside(conf):
        return ResolvedParams(state["params"], _typed(state["overrides"]), [], [], state.get("targets", {}))

    # Importing Hydra and composing is most of what an unchanged run would cost.
    from pipeline.planning.composition import dump_yaml, load_yaml
    from pipeline.planning.overrides import Composer

    composer = Composer(conf)
    dropped: list[dict[str, Any]] = []
    rewritten: list[str] = []
    if in_experiment:
        params = load_yaml(params_file)
        try:
            composer.compose([])
        except ConfigError:
            # The copy of a --temp experiment lacks untracked presets. DVC composed from the user's own folder.
            composer = Composer(home_root() / conf)
    else:
        params, dropped, rewritten = _recompose(composer, params_file, state)
    _check_nothing_is_replaced(composer)
    for path in (path for path in config_files(conf) if b"${now:" in path.read_bytes()):
        log.warning("%s: ${now:...} keeps its value until conf/ changes. Name a run with `dvc exp run --name`.", path)
    overrides = composer.infer(params)
    targets = _compose_targets(composer, params, overrides)
    if not in_experiment:
        write_text(params_file, dump_yaml(params))
        digests |= _digests([params_file])
    state = {"format_version": STATE_VERSION, "files": digests, "params": params, "overrides": overrides}
    write_json(state_file, state | ({"targets": targets} if targets else {}))
    return ResolvedParams(params, _typed(overrides), _typed(dropped), rewritten, targets)


def present_params(
    conf: Path, params_file: Path, state_file: Path, target: str | None = None, *, environment: bool
) -> dict[str, Any]:
    """What `settle_params` would give now; nothing is written. `environment`: also follow what lies outside `conf/`."""
    state = _read_state(state_file)
    unedited = state is not None and state["files"] == _sources(conf, params_file)
    if state and unedited and not (environment and _looks_outside(conf)):
        return params_in_state(state, target)
    from pipeline.planning.overrides import Composer

    try:
        composer = Composer(conf)
        params = _recompose(composer, params_file, state)[0]
        return _of_target(params, _compose_targets(composer, params, composer.infer(params)) if target else {}, target)
    except ConfigError:
        if state and unedited:
            return params_in_state(state, target)  # this machine lacks a variable that the build had
        raise


def params_in_state(state: dict[str, Any], target: str | None) -> dict[str, Any]:
    return _of_target(state["params"], state.get("targets", {}), target)


def target_files(conf: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted((conf / TARGET_CONFIGS.name).glob("*.yaml"))}


def _of_target(params: dict[str, Any], targets: dict[str, Any], target: str | None) -> dict[str, Any]:
    return targets.get(target, {}) if target else {key: value for key, value in params.items() if key != TARGETS_KEY}


def _compose_targets(composer: "Composer", params: dict[str, Any], overrides: list[dict[str, Any]]) -> dict[str, Any]:
    from pipeline.planning.named_targets import compose_targets

    return compose_targets(composer, params, overrides)


def stored_params(state_file: Path) -> dict[str, Any]:
    """The settings when `state_file` was written. Empty if there is none."""
    state = _read_state(state_file)
    return state["params"] if state else {}


def stored_params_text(conf: Path, state_file: Path) -> str:
    """The text of `params.yaml` when `state_file` was written, or else what `conf/` gives."""
    from pipeline.planning.composition import compose_params, dump_yaml

    params = compose_params(conf, [])[0]
    return dump_yaml(_ordered_like(stored_params(state_file) or params, params))


def params_digest(state_file: Path, params_file: Path) -> str | None:
    """The start of the SHA-256 that `params.yaml` had when `state_file` was written."""
    state = _read_state(state_file)
    return state["files"].get(params_file.as_posix()) if state else None


def config_files(conf: Path) -> list[Path]:
    """Hydra follows links to folders, and so does this."""
    return [path for path in folder_files(conf).values() if path.suffix == ".yaml"]


def _check_nothing_is_replaced(composer: "Composer") -> None:
    from pipeline.planning.composition import replaced_settings

    config = composer.conf / "config.yaml"
    for key, preset in replaced_settings(composer.conf, composer.compose([])[1]).items():
        problem = f"{config} sets {key}, but the preset {preset} replaces it."
        if key == "model.source":
            raise ConfigError(problem, "Write `- model: null` in the `defaults` list at its top.")
        log.warning("%s Move that preset's line above `_self_` in the `defaults` list.", problem)


def _recompose(
    composer: "Composer", params_file: Path, state: dict[str, Any] | None
) -> tuple[dict[str, Any], list[dict[str, Any]], list[str]]:
    """The settings, the overrides that no longer hold, and the keys of `params.yaml` that give way to `conf/`."""
    from pipeline.planning.composition import load_yaml
    from pipeline.planning.overrides import differences, patched

    params, dropped = composer.reapply(state["overrides"] if state else [])
    rewritten = []
    # Whatever else changed params.yaml, an editor or `git checkout`, has the last word on those keys.
    known = state["params"] if state else params
    for key, (_, value) in differences(known, load_yaml(params_file) if params_file.exists() else known).items():
        if state:
            params = patched(params, key, value)
        else:
            rewritten.append(".".join(key))
    return params, dropped, rewritten


def _read_state(state_file: Path) -> dict[str, Any] | None:
    if not state_file.exists():
        return None
    with suppress(InputError):
        state = read_json(state_file)
        if isinstance(state, dict) and state.keys() >= {"files", "params", "overrides"}:
            return state
    raise InputError(f"{state_file} is damaged.", f"Restore it from Git, or clear all overrides: rm {state_file}")


def _sources(conf: Path, params_file: Path) -> dict[str, str]:
    """A digest of each file that the settings can come from, with one for all that are in the package."""
    digests = _digests([*config_files(conf), params_file])
    if packaged := [(path.name, sha256(path)) for path in packaged_files(conf)]:
        digests[SEARCH_PATH] = hashlib.sha256(repr(packaged).encode()).hexdigest()[:16]
    return digests


def _digests(paths: list[Path]) -> dict[str, str]:
    return {path.as_posix(): sha256(path)[:16] for path in paths if path.exists()}


def _looks_outside(conf: Path) -> bool:
    return any(_OUTSIDE.search(path.read_bytes()) for path in config_files(conf))


def _ordered_like(value: Any, model: Any) -> Any:
    """The state is stored with sorted keys, and `params.yaml` in the order of `conf/`."""
    if not (isinstance(value, dict) and isinstance(model, dict)):
        return value
    return {key: _ordered_like(value[key], model.get(key)) for key in model | value if key in value}


def _typed(overrides: list[dict[str, Any]]) -> list[str]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    return [f"{'.'.join(override['key'])}={shown(override['value'])}" for override in overrides]
