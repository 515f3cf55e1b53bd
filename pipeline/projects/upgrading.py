"""What an older project's files must become. It removes nothing from a file that the user may have edited."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pipeline
from pipeline.errors import ConfigError
from pipeline.experiments.lockfile import declared_targets
from pipeline.files import read_json
from pipeline.planning.presets import DEFAULTS, SEARCH_PATH
from pipeline.projects.editing import add_stages, edited, present_text, round_trip, todays_pipeline
from pipeline.projects.template import REQUIREMENTS, template
from pipeline.workspace import CONF, PIPELINE

FORMAT_VERSION = 2
CONFIG = CONF / "config.yaml"
Changes = dict[Path, str | None]  # each file's new text, or None to delete it
# Release 0.1 copied its presets into each project. By name, the digests of those copies.
_COPIED_PRESETS = Path(__file__).with_name("presets-0.1.json")


def needed_changes() -> Changes:
    """For the project in the working directory."""
    new = {Path(name): text for name, text in template().items()}
    changes: Changes = {
        PIPELINE: edited(PIPELINE, lambda own: add_stages(own, todays_pipeline(declared_targets()))),
        CONFIG: edited(CONFIG, _use_packaged_presets),
    }
    for path, text in new.items():
        if path.name == ".gitignore":
            changes[path] = _with_lines(path, text)
        elif path.is_relative_to(CONF / "data") and not path.exists():
            changes[path] = text  # presets name these
    changes[Path(REQUIREMENTS)] = _with_version(Path(REQUIREMENTS))
    changes |= dict.fromkeys(_unedited_presets())
    return {path: text for path, text in changes.items() if text != (present_text(path) if path.exists() else None)}


def _use_packaged_presets(config: Any) -> None:
    if config["version"] not in range(1, FORMAT_VERSION + 1):
        raise ConfigError(
            f"{CONFIG} has version {config['version']}; this Enginesmith knows up to version {FORMAT_VERSION}.",
            "Install a later Enginesmith.",
        )
    config["version"] = FORMAT_VERSION
    if DEFAULTS.stem not in config["defaults"]:
        config["defaults"].insert(0, DEFAULTS.stem)
    if not _kept_engine_presets_set(config.get("engine", {})):
        _put_engine_before_self(config["defaults"])
    if "hydra" not in config:
        config.insert(list(config).index("version"), "hydra", round_trip().load("searchpath: []"))
    folders = config["hydra"].setdefault("searchpath", [])
    if SEARCH_PATH not in folders:
        folders.append(SEARCH_PATH)


def _kept_engine_presets_set(keys: Collection[str]) -> bool:
    """Whether a preset that the user edited replaces one of these settings of the config, as it must go on doing."""
    kept = set((CONF / "engine").glob("*.yaml")).difference(_unedited_presets())
    return any(key in keys for path in kept for key in round_trip().load(present_text(path)) or ())


def _put_engine_before_self(defaults: Any) -> None:
    """So that an option of the engine that is set in the config wins over the preset's, as in a new project."""
    names = [next(iter(entry)) if isinstance(entry, dict) else entry for entry in defaults]
    if {"engine", "_self_"} <= set(names) and names.index("engine") > names.index("_self_"):
        defaults.insert(names.index("_self_"), defaults.pop(names.index("engine")))


def _unedited_presets() -> list[Path]:
    """They would hide the package's."""
    digests = {CONF / name: digest for name, digest in read_json(_COPIED_PRESETS).items()}
    return [path for path, digest in digests.items() if _digest(present_text(path)) == digest]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _with_lines(path: Path, wanted: str) -> str:
    text = present_text(path)
    return _appended(text, [line for line in wanted.splitlines() if line not in text.splitlines()])


def _with_version(path: Path) -> str:
    """A requirement that is not a plain pin, such as a path or a range, is the user's own choice."""
    text = present_text(path)
    if "enginesmith" not in text.lower():
        return _appended(text, [f"enginesmith=={pipeline.__version__}"])
    return re.sub(r"(?im)^(enginesmith(\[.*\])? *== *)[\w.]+", rf"\g<1>{pipeline.__version__}", text)


def _appended(text: str, lines: list[str]) -> str:
    return "\n".join([*text.splitlines(), *lines]) + "\n" if lines else text
