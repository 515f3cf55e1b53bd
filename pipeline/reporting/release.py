"""An exported folder: the engine's own files at the top, and beside them what vouches for it."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.engines.registry import engine
from pipeline.files import copy_files, folder_files, write_json, write_text
from pipeline.goldens.approval import GOLDENS, Approval, write_approved
from pipeline.manifest import MANIFEST, Manifest, check_files, read_manifest
from pipeline.reporting.checksums import EXPORTED_TASKS, write_checksums
from pipeline.reporting.rendering import render
from pipeline.results import Quality, Speed, TaskScore, TotalDistance, Verdict
from pipeline.sources.licences import is_licence
from pipeline.tasks.pairing import read_pairs


@dataclass(frozen=True, kw_only=True)
class Release:
    engine: Path
    manifest: Manifest
    golden: Path
    approval: Approval
    report: Path
    quality: Quality
    speed: Speed
    verdict: Verdict
    tasks: Path | None = None

    @property
    def task_scores(self) -> dict[str, TaskScore]:
        return {name: pairs.score for name, pairs in read_pairs(self.tasks).items()} if self.tasks else {}


def write_release(release: Release, folder: Path) -> list[str]:
    """Returns the caveats that its card has."""
    manifest = release.manifest
    _copy_engine(release.engine, manifest, folder)
    check_files(folder, manifest)
    if read_manifest(folder) != manifest:
        manifest.write(folder)  # with the project's run-time options
    write_approved(release.golden, release.approval, folder / GOLDENS)
    copy_files(release.report, ["index.html"], folder / "report")
    release.quality.write(folder / "metrics/quality.json")
    release.speed.write(folder / "metrics/speed.json")
    release.verdict.write(folder / "metrics/verdict.json")
    if release.tasks:
        copy_files(release.tasks, list(folder_files(release.tasks)), folder / EXPORTED_TASKS)
        write_json(folder / "metrics/tasks.json", {name: score.plain() for name, score in release.task_scores.items()})
    declared = engine(manifest.engine)
    caveats = [*declared.caveats(manifest), *declared.export(folder, manifest)]
    write_text(folder / "README.md", model_card(release, caveats))
    write_checksums(folder, manifest)
    return caveats


def _copy_engine(source: Path, manifest: Manifest, folder: Path) -> None:
    """Where tools look for one file in several folders, all but the topmost are links."""
    firsts: dict[str, str] = {}
    for name in sorted(manifest.files, key=lambda name: name.count("/")):
        first = firsts.setdefault(manifest.files[name], name)
        if first != name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # a volume may have no links
                (folder / name).symlink_to(os.path.relpath(folder / first, (folder / name).parent))
    copy_files(source, [name for name in (MANIFEST, *manifest.files) if not (folder / name).is_symlink()], folder)


def commands(manifest: Manifest) -> list[str]:
    return [shlex.join(command) for command in engine(manifest.engine).commands(manifest)]


def model_card(release: Release, caveats: Sequence[str] = ()) -> str:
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
        "built_for": manifest.hardware.plain(),
    }
    return render(
        "model_card.md",
        name=release.approval.target.name,
        manifest=manifest,
        front_matter=yaml.safe_dump({key: value for key, value in front.items() if value}, sort_keys=False),
        recipe_yaml=yaml.safe_dump(recipe, sort_keys=False),
        commands="\n".join(commands(manifest)),
        caveats=caveats,
        licences=[name for name in manifest.files if is_licence(name)],
        fidelity=_fidelity(release.quality),
        tasks=release.task_scores,
        speed=release.speed,
        verdict=release.verdict,
    )


def _fidelity(quality: Quality) -> dict[str, TotalDistance]:
    """The totals by what they were measured with."""
    base = "Base model" if quality.adapters else "Value"
    return {base if uid is None else f"With run-time adapter {uid}": loss.total for uid, loss in quality.losses.items()}
