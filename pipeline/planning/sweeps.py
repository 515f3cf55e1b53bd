"""Hydra's sweep syntax."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Transformer
from hydra.errors import HydraException

from pipeline.errors import ConfigError
from pipeline.planning.presets import preset_files

_REMEDY = "Write key=a,b, key=range(1,4) or group=glob(*), and put quotes round whatever the shell would read."


def expand(arguments: Sequence[str], conf: Path) -> list[tuple[str, ...]]:
    """The overrides of each combination, the last argument varying fastest."""
    choices: dict[str, list[str]] = {}
    for argument in arguments:
        override = _parse(argument)
        key = override.get_key_element()
        if key in choices:
            raise ConfigError(f"{key} is given twice.", f"List its values once: {key}=a,b")
        choices[key] = [f"{key}={value}" for value in _values(override, conf)] if "=" in argument else [argument]
        if not choices[key]:
            raise ConfigError(f"{argument} has no values.", _REMEDY)
    return list(itertools.product(*choices.values()))


def _values(override: Override, conf: Path) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if isinstance(pattern := override.value(), Glob):
        return pattern.filter(list(preset_files(conf, override.key_or_group)))
    if not override.is_discrete_sweep():
        raise ConfigError(f"{override.input_line} is continuous, and a sweep tries every value.", _REMEDY)
    return list(dict.fromkeys(map(str, override.sweep_iterator(transformer=Transformer.str))))


def parse_values(arguments: Sequence[str]) -> dict[str, Any]:
    """Of overrides that each give one value, by dotted key."""
    values = {}
    for override in map(_parse, arguments):
        if override.is_sweep_override() or override.is_delete():
            raise ConfigError(f"{override.input_line} does not give one value.", "Write key=value, or key=[a,b].")
        values[override.key_or_group] = override.value()
    return values


def _parse(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException as error:
        raise ConfigError(f"{argument!r} is not an override: {str(error).splitlines()[0]}", _REMEDY) from error
