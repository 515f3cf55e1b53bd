"""The workspace's finished build, for the commands that approve or ship it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import ArtifactError
from pipeline.evaluation.approval import Approval, describe_build
from pipeline.experiments.lockfile import LOCK, read_workspace, unfinished_stage
from pipeline.files import read_json
from pipeline.manifest import Manifest, read_manifest
from pipeline.specs import GoldenSpec
from pipeline.stages.workspace import ENGINE, GOLDEN, REPORT, VERDICT, golden_folder, read_spec


@dataclass(frozen=True)
class Build:
    manifest: Manifest
    verdict: dict[str, Any]
    golden: Path
    approval: Approval  # what to record beside a copy of `golden`


def finished_build() -> Build:
    """Refuses a workspace whose engine, goldens and verdict are not all from one run."""
    if not Path(LOCK).exists():
        raise ArtifactError("Nothing has been built here.", "Run `dvc repro` at the top of a project.")
    if stage := unfinished_stage(read_workspace):
        raise ArtifactError(f"The last run did not finish: {stage} is out of date.", "Run `dvc repro`.")
    if absent := [folder for folder in (ENGINE, GOLDEN, REPORT) if not folder.is_dir()]:
        raise ArtifactError(f"{absent[0]} is missing.", "Run `dvc pull build golden report`, or `dvc repro`.")
    spec, manifest = read_spec("golden", GoldenSpec), read_manifest(ENGINE)
    settings = spec.golden.plain() | {"conversation": spec.conversation and spec.conversation.plain()}
    approval = describe_build(spec.name, manifest, spec.hardware, settings)
    return Build(manifest, read_json(VERDICT), golden_folder(), approval)
