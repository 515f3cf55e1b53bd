"""The defaults and presets that ship in the package, and a project's own beside them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

import pipeline
from pipeline.fast_yaml import YAML_LOADER

PACKAGED = Path(pipeline.__file__).parent / "conf"
DEFAULTS = PACKAGED / "enginesmith.yaml"
SEARCH_PATH = "pkg://pipeline.conf"
GROUPS = ("recipe", "model", "quantize", "engine")  # a recipe chooses the others, so it comes first


def uses_packaged(conf: Path) -> bool:
    """A project of format 1 does not: it has its own copy of everything."""
    with suppress(OSError):
        return SEARCH_PATH.encode() in (conf / "config.yaml").read_bytes()
    return False


def preset_files(conf: Path, group: str) -> dict[str, Path]:
    """By name, sorted. A project's own file hides the package's."""
    folders = (PACKAGED, conf) if uses_packaged(conf) else (conf,)
    return dict(sorted({path.stem: path for folder in folders for path in (folder / group).glob("*.yaml")}.items()))


def packaged_files(conf: Path) -> Iterator[Path]:
    """Those that this project's settings can come from."""
    if uses_packaged(conf):
        yield from sorted(PACKAGED.rglob("*.yaml"))


def model_preset(conf: Path, source: str) -> str | None:
    """The name of the first preset that has this source. The project's own come first."""
    presets = preset_files(conf, "model")
    for name in sorted(presets, key=lambda name: presets[name].is_relative_to(PACKAGED)):
        with suppress(yaml.YAMLError, AttributeError):  # a preset that is not in use may be broken
            if _load(presets[name]).get("source") == source:
                return name
    return None


def with_defaults(params: dict[str, Any]) -> dict[str, Any]:
    """Settings from an earlier release lack the keys that were added since."""
    return _filled(params, _defaults())


def _filled(given: Any, defaults: Any) -> Any:
    if not (isinstance(given, dict) and isinstance(defaults, dict)):
        return given
    return defaults | {key: _filled(value, defaults.get(key)) for key, value in given.items()}


@cache
def _defaults() -> dict[str, Any]:
    defaults = _load(DEFAULTS)
    del defaults["model"]["source"]  # it has none
    return defaults


def _load(path: Path) -> Any:
    return yaml.load(path.read_bytes(), YAML_LOADER)
