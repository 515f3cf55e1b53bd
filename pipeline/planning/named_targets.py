"""The settings of a named target: the project's own, with what `conf/target/NAME.yaml` changes on top."""

from pathlib import Path
from typing import Any

from pipeline.engines.registry import foreign_options
from pipeline.errors import ConfigError
from pipeline.planning.composition import Params, compose_params, load_yaml
from pipeline.planning.nesting import Key, dotted, flatten
from pipeline.planning.overrides import ABSENT, Composer, Override
from pipeline.planning.params import TARGETS_KEY, target_files
from pipeline.planning.presets import GROUPS
from pipeline.workspace import DEFAULT_TARGET

Changes = dict[Key, Any]  # a key of one word that names a group, such as `engine`, chooses a preset


def compose_targets(composer: Composer, params: Params, overrides: list[Override]) -> dict[str, Params]:
    """`params` are the project's own settings, and `overrides` those of its experiment."""
    files = target_files(composer.conf)
    if DEFAULT_TARGET in files:
        raise ConfigError(f"{files[DEFAULT_TARGET]} has the name of the unnamed target.", "Rename it.")
    further = params.get(TARGETS_KEY) or {}
    if not isinstance(further, dict) or not all(isinstance(changes, dict) for changes in further.values()):
        raise ConfigError(f"`{TARGETS_KEY}` is {further!r}.", "Change a target so: -S +targets.NAME.quantize=int4")
    if unknown := [name for name in further if name not in files]:
        recipe = params.get("recipe", "none")
        what = unknown[0] if recipe == "none" else f"--recipe {recipe}"
        raise ConfigError(
            f"There is no target {unknown[0]}.", f"Check the name, or run `enginesmith target add {what}`."
        )
    return {
        name: compose_target(composer, read_changes(path) | as_changes(further.get(name, {})), overrides, str(path))
        for name, path in files.items()
    }


def read_changes(path: Path) -> Changes:
    return as_changes(load_yaml(path))


def as_changes(given: dict[str, Any]) -> Changes:
    """Keys may be dotted, nested or both."""
    return {tuple(key.split(".")): value for key, value in dotted(given).items()}


def compose_target(composer: Composer, changes: Changes, overrides: list[Override], source: str) -> Params:
    """`source` is where the changes are written, for errors."""
    groups = {override["key"][0]: override["value"] for override in overrides if override["group"]}
    groups |= {key[0]: value for key, value in changes.items() if len(key) == 1 and key[0] in GROUPS}
    chosen = [f"{group}=null" if option is None else f"{group}='{option}'" for group, option in groups.items()]
    own = {key: value for key, value in changes.items() if key[0] not in GROUPS or len(key) > 1}
    try:
        presets = flatten(compose_params(composer.conf, chosen)[0])
        # An override of the experiment holds unless the target's presets have a value of their own there.
        inherited = {
            tuple(override["key"]): override["value"]
            for override in overrides
            if not override["group"]
            and override["value"] != ABSENT
            and presets.get(tuple(override["key"]), ABSENT) == override["was"]
        }
        params = compose_params(composer.conf, chosen, inherited | own)[0]
    except ConfigError as error:
        raise ConfigError(f"{source}: {error.problem}", error.remedy) from error
    params.pop(TARGETS_KEY, None)
    for option in foreign_options(params["engine"]):
        if ("engine", option) not in own:
            del params["engine"][option]
    return params
