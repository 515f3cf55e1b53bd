"""The record beside approved goldens. `configure` imports this: no numpy."""

from pathlib import Path
from typing import Any

from pipeline.errors import ArtifactError, ConfigError
from pipeline.files import copy_files, folder_files, read_json, write_json
from pipeline.formats import Quantization
from pipeline.manifest import Manifest
from pipeline.records import Record
from pipeline.sources.origin import Origin

FORMAT_VERSION = 1
GOLDENS = "goldens"
APPROVAL = "approval.json"


class ApprovedTarget(Record):
    name: str
    origin: Origin
    recipe: Quantization
    engine: dict[str, Any]
    adapters: tuple[Origin, ...]
    merged_adapters: tuple[Origin, ...]


class Approval(Record):
    format_version: int = FORMAT_VERSION
    target: ApprovedTarget
    platform: dict[str, str]  # the processor or GPU, the versions of the engine's libraries, and its kernels
    settings: dict[str, Any]  # `golden` in the config


def describe_build(name: str, manifest: Manifest, platform: dict[str, str], settings: dict[str, Any]) -> Approval:
    """`platform` is where the goldens were generated, which after a `dvc pull` is not this machine."""
    target = ApprovedTarget(
        name=name,
        origin=manifest.origin,
        recipe=manifest.recipe,
        engine=manifest.options,
        adapters=manifest.adapters,
        merged_adapters=manifest.merged_adapters,
    )
    return Approval(target=target, platform=platform, settings=settings)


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
    """Any version up to `version`."""
    data = read_json(path)
    found = data.get("format_version") if isinstance(data, dict) else None
    if found not in range(1, version + 1):
        raise ArtifactError(
            f"{path} has format version {found}; this Enginesmith reads up to version {version}.",
            "Upgrade Enginesmith, or run `enginesmith approve` again.",
        )
    return data
