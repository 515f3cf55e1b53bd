"""Works out how `params.yaml` differs from `conf/`, and carries those overrides across edits.

`dvc exp run -S` writes `params.yaml` and tells a stage nothing else, so the overrides are inferred from the result.
Each remembers what `conf/` said at the time. It lasts until `conf/` says something else about that same key or group.
"""

import copy
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError
from pipeline.planning.composition import Params, compose_params, group_options
from pipeline.planning.nesting import Key, flatten
from pipeline.planning.presets import GROUPS, preset_files

Override = dict[str, Any]  # `key` (a list of names), `value`, `was`, and whether it chooses a `group`
ABSENT = "<absent>"


class Composer:
    def __init__(self, conf: Path) -> None:
        self.conf = conf
        self._compose = cache(lambda *overrides: compose_params(conf, list(overrides)))

    def compose(self, groups: list[Override]) -> tuple[Params, dict[str, str]]:
        return self._compose(*(f"{group['key'][0]}='{group['value']}'" for group in groups))

    def infer(self, params: Params) -> list[Override]:
        """A short list of overrides that turns `conf/` into `params`."""
        wanted = flatten(params)
        groups: list[Override] = []
        for group in GROUPS:
            base, choices = self.compose(groups)
            missing = differences(base, params)
            best = None
            fewest = len(missing)
            for option, values in group_options(self.conf, group) if missing else ():
                own = flatten(values)
                helps = any(key in missing and wanted.get(key, ABSENT) == value for key, value in own.items())
                names_another = (group,) in own and own[(group,)] != wanted.get((group,))
                if not helps or names_another:
                    continue
                trial = {"group": True, "key": [group], "value": option, "was": choices[group]}
                try:
                    left = len(differences(self.compose([*groups, trial])[0], params))
                except ConfigError:
                    continue
                if left < fewest:
                    best = trial
                    fewest = left
            groups += [best] if best else []
        changed = differences(self.compose(groups)[0], params)
        values_ = [{"group": False, "key": list(key), "value": new, "was": old} for key, (old, new) in changed.items()]
        return groups + values_

    def reapply(self, overrides: list[Override]) -> tuple[Params, list[Override]]:
        """`conf/` with the overrides that still hold, and those that do not."""
        groups: list[Override] = []
        dropped: list[Override] = []
        for override in (override for override in overrides if override["group"]):
            group = override["key"][0]
            exists = override["value"] in preset_files(self.conf, group)
            (groups if exists and self.compose(groups)[1][group] == override["was"] else dropped).append(override)
        params = self.compose(groups)[0]
        base = flatten(params)
        for override in (override for override in overrides if not override["group"]):
            if base.get(tuple(override["key"]), ABSENT) == override["was"]:
                params = patched(params, tuple(override["key"]), override["value"])
            else:
                dropped.append(override)
        return params, dropped


def differences(old: Params, new: Params) -> dict[Key, tuple[Any, Any]]:
    before, after = flatten(old), flatten(new)
    pairs = {key: (before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after}
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b or isinstance(a, bool) != isinstance(b, bool)}


def patched(params: Params, key: Key, value: Any) -> Params:
    params = node = copy.deepcopy(params)
    for name in key[:-1]:
        if not isinstance(node.get(name), dict):
            node[name] = {}
        node = node[name]
    if value != ABSENT:
        node[key[-1]] = value
    elif not isinstance(node.get(key[-1]), dict) or not node[key[-1]]:
        node.pop(key[-1], None)
    return params
