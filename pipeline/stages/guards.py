"""Holds a stage to its cache key: what it reads must be what the key says, from its start to its end.

DVC caches whatever a successful stage wrote. So a stage fails if one of the user's files, its own code or an earlier
stage's output is not as `configure` and `dvc.lock` describe it. The gate answers for the whole run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.console import log
from pipeline.errors import ArtifactError, EnginesmithError, InputError, UnsupportedError
from pipeline.experiments.lockfile import declared_targets, earlier_stages, locked_outputs
from pipeline.experiments.outputs import differing, distrust
from pipeline.files import read_json, remove
from pipeline.graph import CACHED
from pipeline.memo import identity
from pipeline.planning.code import code_file, file_digest
from pipeline.planning.inputs import Inputs, settings_digests
from pipeline.planning.params import present_params, stored_params
from pipeline.sources.locations import as_written, home_root, route
from pipeline.workspace import CONF, INPUTS, MEMO, OUTPUT_MEMO, OVERRIDES, PARAMS, UNNAMED, Workspace

_AGAIN = "Nothing was cached from it. Run `dvc repro` again."


def run_by_dvc() -> bool:
    """Otherwise nothing is cached, and `dvc.lock` need not describe the workspace."""
    return "DVC_STAGE" in os.environ


@contextmanager
def guarded(stage: str, workspace: Workspace = UNNAMED) -> Iterator[None]:
    if stage not in (*CACHED, "gate"):
        yield
        if stage == "configure":
            _release_damaged_outputs()
        return
    if workspace.refusal.exists():
        raise UnsupportedError(*read_json(workspace.refusal))
    inputs = Inputs.read(workspace.path(INPUTS))
    if stage == "gate":
        _check_whole_run(inputs, workspace)
        yield
        return
    code = _code(workspace.spec(stage))
    states = {path: _state(path) for path in (*inputs.paths(stage), *code)}

    def check() -> None:
        _check_files(inputs, stage)
        for path, state in states.items():
            # The state also shows an edit that was undone, which the stage may have read.
            if _state(path) != state:
                raise InputError(f"{as_written(path)} was written to while `{stage}` ran.", _AGAIN)
        for path, digest in code.items():
            if not path.is_file() or file_digest(path, home_root() / MEMO) != digest:
                raise InputError(f"{as_written(path)} has changed since `configure` read it.", _AGAIN)
        _check_outputs_before(stage, workspace)

    check()
    try:
        yield
    except Exception:
        check()  # a half-written input is the better explanation
        raise
    try:
        check()
    except EnginesmithError:
        for output in CACHED[stage].writes:
            remove(workspace.path(output))
        raise


def changed_sections(inputs: Inputs, workspace: Workspace, *, environment: bool) -> list[str]:
    """The sections of the config that `configure` would now give other values."""
    now = settings_digests(present_params(CONF, PARAMS, OVERRIDES, workspace.target, environment=environment))
    # Where release 0.1.0 ran `configure`, only its record of overrides says what the specs were made from.
    then = inputs.settings or settings_digests(stored_params(OVERRIDES))
    return sorted(section for section in then | now if then and then.get(section) != now.get(section))


def _check_whole_run(inputs: Inputs, workspace: Workspace) -> None:
    _check_files(inputs, None)
    if inputs.settings and (sections := changed_sections(inputs, workspace, environment=False)):
        raise InputError(f"The settings under `{sections[0]}` have changed since `configure` read them.", _AGAIN)
    _check_outputs_before("gate", workspace)


def _check_files(inputs: Inputs, stage: str | None) -> None:
    for change in inputs.changes(home_root() / MEMO, stage):
        raise InputError(f"An input changed after `configure` read it: {change}.", _AGAIN)


def _check_outputs_before(stage: str, workspace: Workspace) -> None:
    if not run_by_dvc():
        return
    recorded = locked_outputs(earlier_stages(workspace.stage(stage)) & set(map(workspace.stage, CACHED)))
    if names := differing(recorded, OUTPUT_MEMO):
        for name in names:
            distrust(name, recorded[name])
        raise ArtifactError(
            f"{names[0]} is damaged: it is not what dvc.lock records.", "Run `dvc repro`, which makes it again."
        )


def _release_damaged_outputs() -> None:
    """After this DVC sees the damage for itself, and restores or rebuilds the output later in the same run."""
    if not run_by_dvc():
        return
    recorded = locked_outputs({workspace.stage(name) for workspace in declared_targets() for name in CACHED})
    for name in differing(recorded, OUTPUT_MEMO):
        if distrust(name, recorded[name]):
            log.warning("%s was damaged, in DVC's cache too. It will be made again.", name)


def _code(path: Path) -> dict[Path, str]:
    if not (run_by_dvc() and path.exists()):
        return {}
    spec = read_json(path)
    specs = (spec, *spec.get("runs", {}).values())
    return {code_file(name): digest for spec in specs for name, digest in spec["code"].items()}


def _state(path: Path) -> list[Any]:
    """Of the file, and of each link on the way to it."""
    with suppress(OSError):
        return [identity(path.stat()), *(identity(place.lstat()) for place in route(path) if place.is_symlink())]
    return []
