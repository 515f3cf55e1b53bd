"""Adds and removes a project's targets: their files under `conf/target/`, and their stages in dvc.yaml."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from pipeline.errors import ConfigError, InputError
from pipeline.experiments.lockfile import declared_stages, declared_targets
from pipeline.files import remove, write_text
from pipeline.graph import CACHED, OVERVIEW_STAGE, STAGES
from pipeline.planning.composition import dump_yaml
from pipeline.planning.named_targets import Changes, compose_target, read_changes
from pipeline.planning.overrides import Composer
from pipeline.planning.plan import parse_settings
from pipeline.projects.editing import add_stages, edited, round_trip, todays_pipeline
from pipeline.workspace import ARTIFACTS, CONF, OVERVIEW, PIPELINE, SPECS, TARGET_CONFIGS, TARGETS, UNNAMED, Workspace

_HEADER = "# What this target changes in conf/config.yaml. A line such as `engine: llama_cpp` chooses a preset.\n"
_OWN_STAGES = (*CACHED, "gate")


def add_targets(wanted: dict[str, Changes]) -> None:
    """All are checked before any is written. One without changes may have a file already, which is then kept."""
    targets = declared_targets()
    files = {}
    for name, changes in wanted.items():
        if name == UNNAMED.name:
            if changes:
                raise InputError(f"`{name}` is the unnamed target.", "Its settings are those of conf/config.yaml.")
            targets = [UNNAMED, *(workspace for workspace in targets if workspace.target)]
            continue
        path = TARGET_CONFIGS / f"{name}.yaml"
        if Workspace(name) not in targets:
            _check_name(name, targets)
            targets.append(Workspace(name))
        if not path.exists():
            values = {".".join(key): value for key, value in changes.items()}
            files[path] = _HEADER + (dump_yaml(values) if values else "")
        elif changes and changes != read_changes(path):
            raise InputError(f"The target {name} exists.", f"Edit {path}, or remove the target first.")
        parse_settings(
            compose_target(Composer(CONF), changes or (read_changes(path) if path.exists() else {}), [], name)
        )
    pipeline = _pipeline_with(targets)
    for path, text in files.items():
        write_text(path, text)
    write_text(TARGETS / ".gitignore", _ignored())
    write_text(PIPELINE.resolve(), pipeline)


def remove_target(workspace: Workspace) -> None:
    """Its approved goldens stay, and so does DVC's cache. The unnamed target's outputs stay too."""
    targets = [other for other in declared_targets() if other != workspace]
    if not targets:
        remedy = "Add another first." if workspace == UNNAMED else f"Run `enginesmith target add {UNNAMED.name}` first."
        raise InputError(f"{workspace.name} is the only target.", remedy)
    write_text(PIPELINE.resolve(), _pipeline_with(targets))
    if workspace.target:
        for path in (TARGET_CONFIGS / f"{workspace.target}.yaml", workspace.path(ARTIFACTS), workspace.path(SPECS)):
            remove(path)
    remove(OVERVIEW)


def _check_name(name: str, targets: Sequence[Workspace]) -> None:
    # DVC reads its files as YAML 1.2, and we as 1.1. Both must take the name for a text.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name) or yaml.safe_load(name) != name:
        raise ConfigError(
            f"{name!r} cannot name a target.",
            "Start with a letter, go on with letters, digits, - and _, and avoid YAML's words, such as `on`.",
        )
    taken = {*declared_stages(PIPELINE), *STAGES, OVERVIEW_STAGE.name}
    taken |= {other.stage(stage) for other in targets for stage in _OWN_STAGES}
    if clashes := taken.intersection(map(Workspace(name).stage, _OWN_STAGES)):
        raise ConfigError(f"The target {name} needs the stage {min(clashes)}, which is taken.", "Choose another name.")


def _pipeline_with(targets: Sequence[Workspace]) -> str:
    dropped = [workspace for workspace in declared_targets() if workspace not in targets]
    wanted = todays_pipeline(targets)
    if UNNAMED in declared_targets() and UNNAMED in targets:
        # A dvc.yaml of an earlier release keeps its own stages until `upgrade` is run.
        present = round_trip().load(PIPELINE.read_bytes())["stages"]
        for name in STAGES:
            if name in present:
                wanted["stages"][name]["deps"] = []
            else:
                del wanted["stages"][name]

    def edit(document: Any) -> None:
        gone = (workspace.stage(stage) for workspace in dropped for stage in _OWN_STAGES)
        for name in (*gone, OVERVIEW_STAGE.name):
            document["stages"].pop(name, None)
        add_stages(document, wanted)

    return edited(PIPELINE, edit)


def _ignored() -> str:
    cached = (output.path for stage in CACHED.values() for output in stage.outputs if output.cached)
    return f"/{OVERVIEW.name}\n" + "".join(
        dict.fromkeys(f"/*/{path.relative_to(ARTIFACTS).parts[0]}\n" for path in cached)
    )
