"""Which folder of approved goldens belongs to a target, and which folders look as if they were meant to."""

import hashlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from pipeline.engines.registry import engine
from pipeline.errors import EnginesmithError
from pipeline.formats import Quantization
from pipeline.goldens.approval import APPROVAL, GOLDENS, Approval, read_approval
from pipeline.sources.locations import locate
from pipeline.workspace import TARGET_CONFIGS

_USUAL_HEADS = {"int8": "int8", "int4": "int8", "int4_awq": "int8", "int4_gptq": "int8", "auto": "auto"}


def approved_folder(
    name: str,
    recipe: Quantization,
    options: Mapping[str, Any],
    platform: Mapping[str, str],
    merged: Sequence[str],
    runtime: Sequence[str],
    target: str | None = None,
) -> str:
    """Such as `goldens/gpt2/openvino-int4_awq-g32`. `merged` and `runtime` are the sources of adapters.

    That of a named target ends in `@NAME`, since two targets of one build may differ in their prompts or template.

    Release 0.1 left the engine's precision tags out of the name. So the record in a folder decides whose it is:
    such a folder still serves the build that it was approved for, and no other build replays or replaces it.
    """
    parts = _precision(recipe, options)
    for label, sources in (("merged", merged), ("lora", runtime)):
        if sources:
            parts.append(_digest(label, sources))
    untagged = f"{GOLDENS}/{name}/{'-'.join(parts)}"
    tags = engine(options["name"]).precision_tags(options, platform)
    tagged = "-".join([untagged, *tags])
    if target:
        return f"{tagged}@{target}"
    if tags and not locate(tagged).exists() and _recorded_tags(untagged) == tags:
        return untagged
    folders = (tagged if number == 1 else f"{tagged}-{number}" for number in count(1))
    return next(folder for folder in folders if _recorded_tags(folder) in (None, tags))


def stray_goldens(
    folder: str, recipe: Quantization, options: Mapping[str, Any], platform: Mapping[str, str]
) -> Iterator[str]:
    """For a target with nothing in its `folder`: a warning for each approval of the same engine and precision."""
    wanted = _precision(recipe, options) + engine(options["name"]).precision_tags(options, platform)
    for path in sorted(locate(GOLDENS).glob(f"[!.]*/[!.]*/{APPROVAL}")):
        other = "/".join([GOLDENS, *path.parts[-3:-1]])
        if _is_anothers(other, folder):
            continue
        approval = _approval(other)
        if approval is None or _precision(approval.target.recipe, approval.target.engine) + _tags(approval) != wanted:
            continue
        target = approval.target
        adapters = ", ".join(adapter.source for adapter in (*target.merged_adapters, *target.adapters))
        subject = f"{target.name} with the adapter {adapters}" if adapters else target.name
        move = f"mkdir -p {shlex.quote(folder.rpartition('/')[0])} && mv {shlex.join([other, folder])}"
        yield (
            f"{other} does not apply: it was approved for {subject}. "
            f"If this build is that one under another name, or its successor, run: {move}"
        )


def _is_anothers(other: str, folder: str) -> bool:
    """Whether `other` is for another target than `folder` is, and one that has not been renamed."""
    theirs, ours = (name.rpartition("/")[2].partition("@")[2] for name in (other, folder))
    return theirs != ours and (not theirs or locate(f"{TARGET_CONFIGS}/{theirs}.yaml").exists())


def _precision(recipe: Quantization, options: Mapping[str, Any]) -> list[str]:
    parts = [options["name"], recipe.format]
    if recipe.group_size:
        parts.append(f"g{recipe.group_size}")
    parts += [f"{bound:g}{unit}" for bound, unit in ((recipe.max_mb, "mb"), (recipe.max_kl, "kl")) if bound]
    if recipe.head != _USUAL_HEADS.get(recipe.format, "none"):
        parts.append(f"head_{recipe.head}")
    if recipe.kv_cache != "none":
        parts.append(f"kv_{recipe.kv_cache}")
    if options["dtype"] != "auto":
        parts.append(options["dtype"])
    if own := engine(options["name"]).own_format(options):
        parts.append(own.name)
    if recipe.exclude:
        parts.append(_digest("exclude", recipe.exclude))
    return parts


def _digest(label: str, names: Sequence[str]) -> str:
    return f"{label}_{hashlib.sha256(repr(list(names)).encode()).hexdigest()[:6]}"


def _approval(folder: str) -> Approval | None:
    """A damaged record is no reason to pass its folder by: the replay reports it."""
    try:
        return read_approval(locate(folder))
    except EnginesmithError:
        return None


def _tags(approval: Approval) -> list[str]:
    options = approval.target.engine
    return engine(options["name"]).precision_tags(options, approval.platform)


def _recorded_tags(folder: str) -> list[str] | None:
    approval = _approval(folder)
    return None if approval is None else _tags(approval)
