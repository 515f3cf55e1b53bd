"""Brings `params.yaml` up to date with `conf/`, keeping the overrides of an applied experiment."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError
from pipeline.files import read_json, sha256, write_json, write_text
from pipeline.sources.locations import home_root

STATE_VERSION = 1


@dataclass(frozen=True)
class Settled:
    params: dict[str, Any]
    overrides: list[str]  # in force, as one would type them after -S
    dropped: list[str]  # ended by an edit under conf/
    rewritten: list[str]  # keys that params.yaml had otherwise, when there was no record of which side had changed


def settle_params(conf: Path, params_file: Path, state_file: Path, *, in_experiment: bool) -> Settled:
    """In an experiment DVC has just composed `params.yaml`, and it is the truth. Otherwise `conf/` is."""
    state = read_json(state_file) if state_file.exists() else None
    files = sorted(conf.rglob("*.yaml"))
    reads_environment = any(b"${oc." in path.read_bytes() for path in files)

    def digests() -> dict[str, str]:
        return {path.as_posix(): sha256(path)[:16] for path in [*files, params_file] if path.exists()}

    if state and state["files"] == digests() and not reads_environment:
        return Settled(state["params"], _typed(state["overrides"]), [], [])

    # Importing Hydra and composing is most of what an unchanged run would cost.
    from pipeline.planning.composition import dump_yaml, load_yaml
    from pipeline.planning.overrides import Composer, differences, patched

    composer = Composer(conf)
    dropped: list[dict[str, Any]] = []
    rewritten: list[str] = []
    if in_experiment:
        params = load_yaml(params_file)
        try:
            composer.compose([])
        except ConfigError:
            # The copy of a --temp experiment lacks untracked presets. DVC composed from the user's own folder.
            composer = Composer(home_root() / conf)
    else:
        params, dropped = composer.reapply(state["overrides"] if state else [])
        # Whatever else changed params.yaml, an editor or `git checkout`, has the last word on those keys.
        known = state["params"] if state else params
        for key, (_, value) in differences(known, load_yaml(params_file) if params_file.exists() else known).items():
            if state:
                params = patched(params, key, value)
            else:
                rewritten.append(".".join(key))
    overrides = composer.infer(params)
    if not in_experiment:
        write_text(params_file, dump_yaml(params))
    state = {"format_version": STATE_VERSION, "files": digests(), "params": params, "overrides": overrides}
    write_json(state_file, state)
    return Settled(params, _typed(overrides), _typed(dropped), rewritten)


def _typed(overrides: list[dict[str, Any]]) -> list[str]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    return [f"{'.'.join(override['key'])}={shown(override['value'])}" for override in overrides]
