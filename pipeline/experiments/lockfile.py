"""Whether a set of outputs belongs together. A failed or partial run leaves an earlier run's files behind it."""

import hashlib
import re
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import ArtifactError
from pipeline.fast_yaml import YAML_LOADER
from pipeline.graph import STAGES
from pipeline.workspace import PIPELINE, UNNAMED, WEIGHTS, Workspace

Reader = Callable[[str], bytes | None]  # a file of a workspace or a commit, by its path in the project; None if absent
LOCK = "dvc.lock"


def read_workspace(name: str) -> bytes | None:
    return Path(name).read_bytes() if Path(name).is_file() else None


def unfinished_stage(read: Reader, last: str = "report") -> str | None:
    """The first stage up to `last` whose output was not made from the present specs and inputs, if there is one.

    `dvc status` cannot tell this of a commit, and counts weights that were never pushed as a change.
    """
    stages = _stages(read, LOCK)
    makers = {out["path"]: (name, out["md5"]) for name, stage in stages.items() for out in stage.get("outs", ())}

    def check(name: str) -> str | None:
        if name not in stages:
            return name
        inputs = stages[name].get("deps", ())
        upstream = dict.fromkeys(makers[dep["path"]][0] for dep in inputs if dep["path"] in makers)
        if earlier := next(filter(None, map(check, upstream)), None):
            return earlier
        for dep in inputs:
            if dep["path"] in makers and makers[dep["path"]][1] != dep["md5"]:
                return name
        entries = (*inputs, *stages[name].get("outs", ()))
        files = (entry for entry in entries if _is_in_git(Path(entry["path"])))
        return name if any(_md5(read(entry["path"])) != entry["md5"] for entry in files) else None

    return check(last)


def locked_outputs(stages: Collection[str]) -> dict[str, str]:
    """The hash that the workspace's lock records for each output of `stages`, by its path."""
    locked = _stages(read_workspace, LOCK)
    outputs = (out for name in locked if name in stages for out in locked[name].get("outs", ()))
    return {out["path"]: out["md5"] for out in outputs if "md5" in out}


def locked_hashes(stage: str) -> dict[str, str]:
    """Of the inputs and outputs of its last run, by path."""
    locked = _stages(read_workspace, LOCK).get(stage, {})
    return {
        entry["path"]: entry["md5"] for kind in ("deps", "outs") for entry in locked.get(kind, ()) if "md5" in entry
    }


def declared_targets() -> list[Workspace]:
    """Those that dvc.yaml has stages for, in its order."""
    stages = _stages(read_workspace, str(PIPELINE))
    commands = (str(definition.get("cmd")) for definition in stages.values())
    named = [Workspace(match[1]) for command in commands if (match := re.search(r"gate --target (\S+)$", command))]
    return [UNNAMED, *named] if "report" in stages or not named else named


def declared_stages(pipeline: Path) -> list[str]:
    """Those of a project's own dvc.yaml, which may be from an earlier release. Without the file, all of today's."""
    return list(_stages(read_workspace, str(pipeline)) or STAGES)


def earlier_stages(stage: str) -> set[str]:
    """Those that `stage` depends on in the project's own dvc.yaml, directly or not."""
    stages = _stages(read_workspace, str(PIPELINE))
    makers = {
        Path(next(iter(entry)) if isinstance(entry, dict) else entry): name
        for name, definition in stages.items()
        for kind in ("outs", "metrics", "plots")
        for entry in definition.get(kind, ())
    }
    found: set[str] = set()
    waiting = [stage]
    while waiting:
        inputs = [Path(dep) for dep in stages.get(waiting.pop(), {}).get("deps", ())]
        direct = {makers[place] for dep in inputs for place in (dep, *dep.parents) if place in makers}
        waiting += direct - found
        found |= direct
    return found


def _stages(read: Reader, name: str) -> dict[str, Any]:
    try:
        return _parsed(read(name) or b"").get("stages", {})
    except (yaml.YAMLError, AttributeError) as error:
        raise ArtifactError(f"{name} is damaged, or has a merge conflict.", "Restore it from Git.") from error


@lru_cache(maxsize=4)
def _parsed(text: bytes) -> Any:
    """Read-only. A stage asks for the same two files many times."""
    return yaml.load(text, YAML_LOADER) or {}


def _is_in_git(path: Path) -> bool:
    """Specs, metrics and plots are. A commit has no file that DVC caches, in whichever target's folder."""
    cached = (output.path for stage in STAGES.values() for output in stage.outputs if output.cached)
    return path.suffix == ".json" and not any(path.parts[-2:] == own.parts[-2:] for own in (*cached, WEIGHTS))


def _md5(data: bytes | None) -> str | None:
    return None if data is None else hashlib.md5(data, usedforsecurity=False).hexdigest()
