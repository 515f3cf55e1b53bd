"""What this machine and this project lack."""

import configparser
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from pipeline import machine
from pipeline.engines.base import Missing
from pipeline.engines.registry import ENGINES, engine, parse_options
from pipeline.errors import EnginesmithError
from pipeline.planning.composition import compose_params, load_yaml

_NEEDED = ("dvc", "hydra-core", "torch", "transformers", "nvidia-modelopt", "peft")
_EXTRAS = {"sweep": "ray", "s3": "dvc-s3", "datasets": "pyarrow"}


@dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    lacks: list[Missing]
    required: bool = False  # the project's present target cannot be built without it


def diagnose(conf: Path, params: Path) -> list[Finding]:
    """The engine in `params` is tried with its settings there; the others with those of `conf`."""
    current = load_yaml(params).get("engine", {}) if params.exists() else {}
    findings = [Finding("tools", f"Python {sys.version.split()[0]}", _tool_lacks(), required=True)]
    if params.exists():
        findings.append(Finding("project", str(params.resolve().parent), _project_lacks(params.parent)))
    for name in ENGINES:
        chosen = current.get("name") == name
        try:
            composed = current if chosen else compose_params(conf, [f"engine={name}"])[0]["engine"]
            options = parse_options(composed)
            lacks = engine(name).missing(options)
            detail = "" if lacks else f"on {engine(name).hardware(options).name}"
        except EnginesmithError as error:
            lacks, detail = [Missing(error.problem, error.remedy)], ""
        findings.append(Finding(f"engine={name}", detail, lacks, required=chosen))
    for extra, library in _EXTRAS.items():
        lack = Missing(f"{library} is not installed.", f"make install EXTRAS={extra}, or pip install {library}")
        findings.append(Finding(f"extra {extra}", "", [] if machine.version(library) else [lack]))
    return findings


def _tool_lacks() -> list[Missing]:
    lacks = [
        Missing(f"{name} is not installed.", f"pip install {name}") for name in _NEEDED if not machine.version(name)
    ]
    if not shutil.which("git"):
        lacks.append(Missing("Git is not installed.", "Install it with your system's package manager."))
    return lacks


def _project_lacks(root: Path) -> list[Missing]:
    lacks = []
    if not any((folder / ".git").exists() for folder in (root.resolve(), *root.resolve().parents)):
        lacks.append(Missing("This is not a Git repository.", "git init && git add -A && git commit -m 'Start'"))
    if not str(root.resolve()).isascii():
        lacks.append(Missing("DVC fails on --temp and queued experiments under a non-ASCII path.", "Move the project."))
    settings = configparser.ConfigParser()
    settings.read([root / ".dvc/config", root / ".dvc/config.local"])
    if not settings.getboolean("hydra", "enabled", fallback=False):
        lacks.append(Missing("DVC's Hydra composition is off.", "dvc config hydra.enabled true"))
    return lacks
