"""Whether a set of outputs belongs together. A failed or partial run leaves an earlier run's files behind it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import yaml

Reader = Callable[[str], bytes | None]  # a file of a workspace or a commit, by its path in the project; None if absent
LOCK = "dvc.lock"


def read_workspace(name: str) -> bytes | None:
    return Path(name).read_bytes() if Path(name).is_file() else None


def unfinished_stage(read: Reader, last: str = "report") -> str | None:
    """The first stage up to `last` whose output was not made from the present specs and inputs, if there is one.

    `dvc status` cannot tell this of a commit, and counts weights that were never pushed as a change.
    """
    stages = (yaml.load(read(LOCK) or b"", getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}).get("stages", {})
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
        files = (entry for entry in (*inputs, *stages[name].get("outs", ())) if entry["path"].endswith(".json"))
        return name if any(_md5(read(entry["path"])) != entry["md5"] for entry in files) else None

    return check(last)


def _md5(data: bytes | None) -> str | None:
    return None if data is None else hashlib.md5(data, usedforsecurity=False).hexdigest()
