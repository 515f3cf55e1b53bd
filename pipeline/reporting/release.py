"""An exported folder: the engine's own files at the top, and beside them what vouches for it."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.console import track
from pipeline.errors import ArtifactError
from pipeline.evaluation.approval import GOLDENS, Approval, write_approved
from pipeline.files import copy_files, folder_files, sha256, write_json, write_text
from pipeline.manifest import MANIFEST, Manifest, check_files
from pipeline.reporting.rendering import render

CHECKSUMS = "SHA256SUMS"
_AGAIN = "Copy or export the folder again."


@dataclass(frozen=True, kw_only=True)
class Release:
    engine: Path
    manifest: Manifest
    golden: Path
    approval: Approval
    report: Path
    metrics: dict[str, dict[str, Any]]  # `quality`, `speed` and `verdict`


def write_release(release: Release, folder: Path) -> None:
    manifest = release.manifest
    copy_files(release.engine, [MANIFEST, *manifest.files], folder)
    check_files(folder, manifest)
    write_approved(release.golden, release.approval, folder / GOLDENS)
    copy_files(release.report, ["index.html"], folder / "report")
    for name, values in release.metrics.items():
        write_json(folder / "metrics" / f"{name}.json", values)
    write_text(folder / "README.md", _model_card(release))
    digests = {name: manifest.files.get(name) or sha256(path) for name, path in folder_files(folder).items()}
    write_text(folder / CHECKSUMS, "".join(f"{digest}  {name}\n" for name, digest in digests.items()))


def check_checksums(folder: Path) -> None:
    for line in track((folder / CHECKSUMS).read_text("utf-8", "replace").splitlines(), "Checksums"):
        if not (match := re.fullmatch(r"([0-9a-f]{64}) [ *](.+)", line)):
            raise ArtifactError(f"{folder / CHECKSUMS} has a damaged line: {line[:80]!r}.", _AGAIN)
        if not (path := folder / match[2]).is_file():
            raise ArtifactError(f"{path} is missing.", _AGAIN)
        if sha256(path) != match[1]:
            raise ArtifactError(f"{path} is damaged: its hash differs from that in {CHECKSUMS}.", _AGAIN)


def serve_command(manifest: Manifest) -> str:
    """To be run in the engine's folder. An engine with a server of its own names it in its manifest."""
    if "serve" in manifest.details:
        return shlex.join(manifest.details["serve"])
    if manifest.engine == "llama_cpp":
        return f"llama-server --model model.gguf --ctx-size {manifest.limits.max_seq_len}"
    return "enginesmith chat --engine_dir ."


def _model_card(release: Release) -> str:
    manifest, origin = release.manifest, release.manifest.origin
    front: dict[str, Any] = {"license": origin.license, "base_model": origin.commit and origin.source}
    front |= {"pipeline_tag": "text-generation", "tags": ["enginesmith", manifest.engine, manifest.recipe.format]}
    recipe = {
        "quantize": manifest.recipe.plain(),
        "engine": manifest.options | manifest.limits.plain(),
        "toolchain": manifest.toolchain,
        "built_for": manifest.hardware,
    }
    return render(
        "model_card.md",
        name=release.approval.target.name,
        manifest=manifest,
        front_matter=yaml.safe_dump({key: value for key, value in front.items() if value}, sort_keys=False),
        recipe_yaml=yaml.safe_dump(recipe, sort_keys=False),
        serve=serve_command(manifest),
        **release.metrics,
    )
