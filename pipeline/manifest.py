"""`manifest.json`: what an engine folder is, what it takes, and the hash of each of its files."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pipeline.budget import Search
from pipeline.errors import ArtifactError
from pipeline.files import folder_files, read_json, sha256, write_json
from pipeline.formats import Quantization
from pipeline.limits import Limits
from pipeline.machine import Hardware
from pipeline.migration import migrate_manifest
from pipeline.models.decoder import Model
from pipeline.records import Record, optional
from pipeline.sources.origin import Origin

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_RESTORE = "In a project, run `dvc repro`, which makes a damaged engine again. Otherwise copy or export it again."


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    engine: str
    options: dict[str, Any]  # the `engine` settings of the build
    origin: Origin
    model: Model  # all that a runner needs to know of it
    model_config: dict[str, Any]  # the checkpoint's config.json, for the record
    recipe: Quantization
    limits: Limits
    vocab_size: int
    end_ids: tuple[int, ...]  # any of them ends an answer; the first fills arrays
    adapters: tuple[Origin, ...]  # run-time adapters in uid order, kept under lora/<uid>/
    merged_adapters: tuple[Origin, ...]
    toolchain: dict[str, str]
    hardware: Hardware
    details: dict[str, Any]  # the engine's own facts: tensor types, precision, what it emulates
    files: dict[str, str]  # name: SHA-256
    notes: tuple[str, ...] = ()  # see `StoredWeights`
    search: Search | None = optional()

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        return replace(self, options=self.options | dict(changes))

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.plain() | {"checksum": _checksum(self.plain())})


def _checksum(content: dict[str, Any]) -> str:
    """The manifest guards the other files, and this guards the manifest."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def hash_files(folder: Path) -> dict[str, str]:
    return {name: sha256(path) for name, path in folder_files(folder).items() if name != MANIFEST}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise ArtifactError(
            f"{folder} is not an engine folder: it has no {MANIFEST}.",
            "Build one with `dvc repro`, or name another folder with --engine_dir.",
        )
    data = read_json(path)
    found = data.get("format_version") if isinstance(data, dict) else None
    if found not in range(1, FORMAT_VERSION + 1):
        raise ArtifactError(
            f"{path} has format version {found}; this Enginesmith reads up to version {FORMAT_VERSION}.",
            "Upgrade Enginesmith, or rebuild the engine.",
        )
    if data.pop("checksum", None) != _checksum(data):
        raise ArtifactError(f"{path} is damaged or edited: its checksum does not match.", _RESTORE)
    return Manifest.parse(migrate_manifest(data))


def check_files(folder: Path, manifest: Manifest) -> None:
    for name, digest in manifest.files.items():
        if not (folder / name).is_file():
            raise ArtifactError(f"{folder / name} is missing.", _RESTORE)
        if sha256(folder / name) != digest:
            raise ArtifactError(f"{folder / name} is damaged: its hash differs from the manifest's.", _RESTORE)
