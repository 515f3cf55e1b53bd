"""Where the approved goldens of a target are kept, and the record beside them. `configure` imports this: no numpy."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import Recipe, Record
from pipeline.errors import ArtifactError, ConfigError
from pipeline.files import copy_files, folder_files, read_json, write_json
from pipeline.manifest import Manifest, Origin

FORMAT_VERSION = 1
GOLDENS = "goldens"
APPROVAL = "approval.json"
# Engine options that choose a precision on purpose. A change to any other is what approved goldens are there to test.
_PRECISION_OPTIONS = ("dtype", "gguf_type")


class ApprovedTarget(Record):
    name: str
    origin: Origin
    recipe: Recipe
    engine: dict[str, Any]
    adapters: tuple[Origin, ...]
    merged_adapters: tuple[Origin, ...]


class Approval(Record):
    format_version: int = FORMAT_VERSION
    target: ApprovedTarget
    platform: dict[str, str]  # the processor or GPU, and the versions of the engine's libraries
    settings: dict[str, Any]  # `golden` in the config


def approved_folder(
    name: str, recipe: Recipe, options: Mapping[str, Any], merged: Sequence[str], runtime: Sequence[str]
) -> str:
    """Such as `goldens/gpt2/openvino-int4_awq-g32`. `merged` and `runtime` are the sources of adapters."""
    parts = [options["name"], recipe.format]
    if recipe.group_size:
        parts.append(f"g{recipe.group_size}")
    if recipe.head != ("int8" if recipe.format in ("int8", "int4", "int4_awq") else "none"):
        parts.append(f"head_{recipe.head}")
    if recipe.kv_cache != "none":
        parts.append(f"kv_{recipe.kv_cache}")
    parts += [options[key] for key in _PRECISION_OPTIONS if options.get(key) not in (None, "auto")]
    for label, names in (("exclude", recipe.exclude), ("merged", merged), ("lora", runtime)):
        if names:
            parts.append(f"{label}_{hashlib.sha256(repr(list(names)).encode()).hexdigest()[:6]}")
    return f"{GOLDENS}/{name}/{'-'.join(parts)}"


def describe_build(name: str, manifest: Manifest, hardware: dict[str, str], settings: dict[str, Any]) -> Approval:
    """`hardware` is where the goldens were generated, which after a `dvc pull` is not this machine."""
    target = ApprovedTarget(
        name=name,
        origin=manifest.origin,
        recipe=manifest.recipe,
        engine=manifest.options,
        adapters=manifest.adapters,
        merged_adapters=manifest.merged_adapters,
    )
    return Approval(target=target, platform=hardware | manifest.toolchain, settings=settings)


def write_approved(golden: Path, approval: Approval, destination: Path) -> None:
    copy_files(golden, list(folder_files(golden)), destination)
    write_json(destination / APPROVAL, approval.plain())


def read_approval(folder: Path) -> Approval | None:
    """None for a folder of arrays that nobody approved."""
    if not (path := folder / APPROVAL).exists():
        return None
    data = read_versioned(path, FORMAT_VERSION)
    try:
        return Approval.parse(data)
    except ConfigError as error:
        raise ArtifactError(f"{path} is damaged: {error.problem}", "Restore it from Git, or approve again.") from error


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    data = read_json(path)
    if (found := data.get("format_version") if isinstance(data, dict) else None) != version:
        raise ArtifactError(
            f"{path} has format version {found}; this Enginesmith reads version {version}.",
            "Upgrade Enginesmith, or run `enginesmith approve` again.",
        )
    return data
