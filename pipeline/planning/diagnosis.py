"""What this machine and this project lack."""

import configparser
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline import machine
from pipeline.engines.base import Missing, Suggestion
from pipeline.engines.options import EngineOptions
from pipeline.engines.registry import ENGINES, engine, parse_options
from pipeline.errors import EnginesmithError
from pipeline.planning.composition import compose_params, load_yaml

_NEEDED = ("dvc", "hydra-core", "torch", "transformers", "nvidia-modelopt", "peft")
_EXTRAS = {"sweep": "ray", "s3": "dvc-s3", "datasets": "pyarrow", "tasks": "lm_eval"}


@dataclass(frozen=True)
class Readiness:
    subject: str
    detail: str
    missing: list[Missing]
    required: bool = False  # the project's present target cannot be built without it
    suggestions: Sequence[Suggestion] = ()


def diagnose(conf: Path, params: Path) -> list[Readiness]:
    """The engine in `params` is tried with its settings there; the others with those of `conf`."""
    current = load_yaml(params).get("engine", {}) if params.exists() else {}
    parts = [Readiness("tools", f"Python {sys.version.split()[0]}", _missing_tools(), required=True)]
    if params.exists():
        parts.append(Readiness("project", str(params.resolve().parent), _missing_from_project(params.parent)))
    for name in ENGINES:
        chosen = current.get("name") == name
        try:
            composed = current if chosen else compose_params(conf, [f"engine={name}"])[0]["engine"]
            parts.append(_engine_readiness(parse_options(composed), required=chosen))
        except EnginesmithError as error:
            parts.append(Readiness(f"engine={name}", "", [Missing(error.problem, error.remedy)], required=chosen))
    for extra, library in _EXTRAS.items():
        absent = Missing(f"{library} is not installed.", machine.install_command(extra, library))
        parts.append(Readiness(f"extra {extra}", "", [] if machine.version(library) else [absent]))
    return parts


def _engine_readiness(options: EngineOptions, *, required: bool) -> Readiness:
    declared = engine(options.name)
    subject = f"engine={options.name}"
    if missing := declared.missing(options):
        return Readiness(subject, "", missing, required)
    hardware = declared.hardware(options)
    return Readiness(subject, f"on {hardware.name}", [], required, declared.suggestions(hardware))


def _missing_tools() -> list[Missing]:
    missing = [
        Missing(f"{name} is not installed.", f"pip install {name}") for name in _NEEDED if not machine.version(name)
    ]
    if not shutil.which("git"):
        missing.append(Missing("Git is not installed.", "Install it with your system's package manager."))
    return missing


def _missing_from_project(root: Path) -> list[Missing]:
    missing = []
    if not any((folder / ".git").exists() for folder in (root.resolve(), *root.resolve().parents)):
        missing.append(Missing("This is not a Git repository.", "git init && git add -A && git commit -m 'Start'"))
    if not str(root.resolve()).isascii():
        missing.append(
            Missing("DVC fails on --temp and queued experiments under a non-ASCII path.", "Move the project.")
        )
    settings = configparser.ConfigParser()
    settings.read([root / ".dvc/config", root / ".dvc/config.local"])
    if not settings.getboolean("hydra", "enabled", fallback=False):
        missing.append(Missing("DVC's Hydra composition is off.", "dvc config hydra.enabled true"))
    return missing
