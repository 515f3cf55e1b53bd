"""Takes back the overrides of an experiment in the workspace that was refused, failed, was killed or never started.

DVC writes them to `params.yaml` before the first stage, and leaves them there whatever happens.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.console import log
from pipeline.errors import EnginesmithError, InputError
from pipeline.experiments.git import git
from pipeline.experiments.lockfile import LOCK, declared_targets
from pipeline.files import folder_files, read_json, sha256, staged, write_json, write_text
from pipeline.planning.params import params_digest, stored_params_text
from pipeline.sources.locations import home_root
from pipeline.workspace import ARTIFACTS, CONF, OVERRIDES, PARAMS, SPECS, UNNAMED, WORK, Workspace

_SAVED = WORK / "before-experiment"
_SAVED_SPECS = _SAVED / "specs"
_EXPERIMENT = _SAVED / "experiment.json"
_LAST_SEEN = WORK / "experiments-seen"  # only its mtime counts
_LAUNCHED = Path(".dvc/tmp/exps/run")  # DVC's notes of each experiment, by the commit that holds its first state


@contextmanager
def provisional(stage: str, workspace: Workspace = UNNAMED) -> Iterator[None]:
    """Around every stage. The specs are saved when an experiment starts, and forgotten when it reaches its end."""
    name = os.environ.get("DVC_EXP_NAME") if home_root().resolve() == Path.cwd() else None
    if stage in ("configure", "gate"):
        if "DVC_EXP_NAME" not in os.environ:
            _take_back_unstarted()
        _LAST_SEEN.parent.mkdir(parents=True, exist_ok=True)
        _LAST_SEEN.touch()
    if stage == "configure":
        _start_run(name)
    try:
        yield
    except BaseException:
        if name and _EXPERIMENT.exists():
            # The stage's own error is the one to show.
            with suppress(OSError, EnginesmithError):
                _restore()
                log.info("The experiment did not finish, so its overrides are taken back.")
        raise
    if stage == "gate" and workspace == declared_targets()[-1]:
        shutil.rmtree(_SAVED, ignore_errors=True)


def _take_back_unstarted() -> None:
    """An experiment that DVC turned away as busy ran no stage, and its `params.yaml` would pass for the user's edit."""
    known = params_digest(OVERRIDES, PARAMS)
    if not (known and _LAST_SEEN.exists() and PARAMS.exists()) or sha256(PARAMS).startswith(known):
        return
    for note in _LAUNCHED.glob("*/*.run"):
        with suppress(OSError, InputError):
            launched = read_json(note)
            unseen = launched.get("location") == "workspace" and note.stat().st_mtime > _LAST_SEEN.stat().st_mtime
            if unseen and git(Path.cwd(), "cat-file", "blob", f"{note.stem}:./{PARAMS}") == PARAMS.read_bytes():
                write_text(PARAMS, stored_params_text(CONF, OVERRIDES))
                log.info("The experiment %s never started, so its overrides are taken back.", launched.get("name"))
                return


def _start_run(name: str | None) -> None:
    killed = _killed_experiment()
    if name:
        if not killed:
            _save_specs()
        write_json(_EXPERIMENT, {"name": name, "params": sha256(PARAMS)})
    elif killed and PARAMS.exists() and sha256(PARAMS) == killed["params"]:
        _restore()
        log.info("The experiment %s did not finish, so its overrides are taken back.", killed["name"])
    else:
        shutil.rmtree(_SAVED, ignore_errors=True)


def _killed_experiment() -> dict[str, str] | None:
    """The last one, if DVC never recorded it and nothing has replaced its specs. One with targets has no gate."""
    if not _EXPERIMENT.exists():
        return None
    experiment = read_json(_EXPERIMENT)
    known = params_digest(OVERRIDES, PARAMS)
    untouched = known == params_digest(_SAVED_SPECS / OVERRIDES.name, PARAMS)
    if not untouched and not (known and experiment["params"].startswith(known)):
        return None
    try:
        recorded = git(Path.cwd(), "for-each-ref", f"refs/exps/*/*/{experiment['name']}")
    except InputError:
        return None
    return None if recorded else experiment


def _save_specs() -> None:
    with staged(_SAVED, WORK / "saving") as scratch:
        if SPECS.is_dir():
            shutil.copytree(SPECS, scratch / _SAVED_SPECS.name)


def _restore() -> None:
    saved = folder_files(_SAVED_SPECS)
    write_text(PARAMS, stored_params_text(CONF, _SAVED_SPECS / OVERRIDES.name))
    for name, path in folder_files(SPECS).items():
        if name not in saved:
            path.unlink()
    for name, path in saved.items():
        write_text(SPECS / name, path.read_text("utf-8", "replace"))
    shutil.rmtree(_SAVED)
    # DVC stages each step's files, and its next experiment fails on a file that is both staged and modified.
    with suppress(InputError):
        git(Path.cwd(), "reset", "--quiet", "--", str(PARAMS), LOCK, str(ARTIFACTS))
