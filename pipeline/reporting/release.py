"""An exported folder: the engine's own files at the top, and beside them what vouches for it."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.files import copy_files, write_json, write_text
from pipeline.goldens.approval import GOLDENS, Approval, write_approved
from pipeline.manifest import MANIFEST, Manifest, check_files
from pipeline.reporting.checksums import write_checksums
from pipeline.reporting.rendering import render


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
    write_text(folder / "README.md", model_card(release))
    write_checksums(folder, manifest)


def commands(manifest: Manifest) -> list[str]:
    """The serving command, and then any others that the engine names in its manifest."""
    return [serve_command(manifest), *map(shlex.join, manifest.details.get("commands", ()))]


def serve_command(manifest: Manifest) -> str:
    """To be run in the engine's folder. An engine with a server of its own names it in its manifest."""
    if "serve" in manifest.details:
        return shlex.join(manifest.details["serve"])
    if manifest.engine == "llama_cpp":
        return f"llama-server --model model.gguf --ctx-size {manifest.limits.max_seq_len}"
    return "enginesmith chat --engine_dir ."


def model_card(release: Release) -> str:
    manifest = release.manifest
    origin = manifest.origin
    # A reader that knows no front matter renders it as Markdown, where it cannot be escaped.
    licence = origin.license if re.fullmatch(r"[\w.,+ -]*", origin.license or "") else "other"
    front: dict[str, Any] = {"license": licence, "base_model": origin.commit and origin.source}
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
        commands="\n".join(commands(manifest)),
        fidelity=_fidelity(release.metrics["quality"]),
        **release.metrics,
    )


def _fidelity(quality: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The totals by what they were measured with. Adapters come first: an engine that has one is run with it."""
    adapters = quality.get("adapters", {})
    totals = {f"With run-time adapter {uid}": adapters[uid]["total"] for uid in sorted(adapters, key=int)}
    if "total" in quality:
        totals["Base model" if adapters else "Value"] = quality["total"]
    return totals
