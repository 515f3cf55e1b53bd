"""Edits a project's YAML files, and keeps their comments."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from pipeline.errors import ConfigError
from pipeline.graph import LAUNCHER, dvc_yaml
from pipeline.planning.composition import LIMIT_MB
from pipeline.text.reading import read_text
from pipeline.workspace import Workspace


def present_text(path: Path) -> str:
    return read_text(path, LIMIT_MB) if path.exists() else ""


def edited(path: Path, edit: Callable[[Any], None]) -> str:
    """The file's own text, if `edit` changes no value."""
    text = present_text(path)
    try:
        document = round_trip().load(text)
        edit(document)
    except (YAMLError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} cannot be edited: {error}", "Mend it until `dvc repro` accepts it.") from error
    if document == round_trip().load(text):
        return text
    stream = io.StringIO()
    round_trip().dump(document, stream)
    return stream.getvalue()


def round_trip() -> YAML:
    """It keeps comments and quotes."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1 << 16
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", "null"))
    return yaml


def todays_pipeline(targets: Sequence[Workspace]) -> Any:
    """A parsed dvc.yaml, with commands that work in this project."""
    return round_trip().load(dvc_yaml(targets, launcher=LAUNCHER.exists()))


def add_stages(own: Any, wanted: Any) -> None:
    """Of two parsed dvc.yaml files. A new stage goes after the one that it follows in `wanted`.

    Gates stay behind all else: a failed one ends the run.
    """
    stages = own["stages"]
    place = 0
    for name, definition in wanted["stages"].items():
        if name not in stages:
            stages.insert(place, name, definition)
        elif absent := [path for path in definition["deps"] if path not in stages[name]["deps"]]:
            stages[name]["deps"].extend(absent)
        place = list(stages).index(name) + 1
