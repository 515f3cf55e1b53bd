"""The workspace's finished build, for the commands that approve, verify or ship it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from pipeline.engines.registry import engine, parse_options
from pipeline.errors import ArtifactError
from pipeline.experiments.lockfile import LOCK, locked_outputs, read_workspace, unfinished_stage
from pipeline.experiments.outputs import differing, distrust
from pipeline.files import folder_files, read_json, sha256
from pipeline.goldens.approval import Approval, describe_build, write_approved
from pipeline.manifest import Manifest, read_manifest
from pipeline.planning.inputs import GONE, Inputs
from pipeline.results import Verdict
from pipeline.specs import GoldenSpec, ReportSpec
from pipeline.stages.guards import changed_sections
from pipeline.workspace import (
    ENGINE,
    GOLDEN,
    INPUTS,
    MEMO,
    OUTPUT_MEMO,
    REPORT,
    TASK_SCORES,
    TASKS,
    VERDICT,
    Workspace,
)

_SHIPPED_STAGES = ("build", "golden", "evaluate", "tasks", "benchmark", "report")


@dataclass(frozen=True)
class Build:
    workspace: Workspace
    manifest: Manifest  # with the run-time options that it was measured with
    verdict: Verdict
    golden: Path
    approval: Approval  # what to record beside a copy of `golden`
    approved_folder: Path
    hashes: dict[str, str]  # of its outputs, as in dvc.lock

    def confirm(self) -> None:
        """After its files were copied: a run may have replaced some of them in the meantime."""
        if not all(Path(name).exists() for name in self.hashes) or differing(self.hashes, OUTPUT_MEMO):
            raise ArtifactError("The build changed while it was being copied.", "Try again when `dvc repro` has ended.")


def finished_build(workspace: Workspace) -> Build:
    """Refuses a workspace whose engine, goldens, metrics and verdict are not all from one run."""
    if not Path(LOCK).exists():
        raise ArtifactError("Nothing has been built here.", "Run `dvc repro` at the top of a project.")
    hashes = checked_outputs(workspace)
    if stage := unfinished_stage(read_workspace, workspace.stage("report")):
        raise ArtifactError(f"The last run did not finish: {stage} is out of date.", "Run `dvc repro`.")
    needed = {"build": ENGINE, "golden": GOLDEN, "report": REPORT} | ({"tasks": TASKS} if has_tasks(workspace) else {})
    if absent := [folder for folder in map(workspace.path, needed.values()) if not folder.is_dir()]:
        stages = " ".join(map(workspace.stage, needed))
        raise ArtifactError(f"{absent[0]} is missing.", f"Run `dvc pull {stages}`, or `dvc repro`.")
    spec = GoldenSpec.read("golden", workspace)
    manifest = read_manifest(workspace.path(ENGINE)).with_options(spec.run_time)
    settings = spec.golden.plain() | {"conversation": spec.conversation and spec.conversation.plain()}
    kernels = engine(manifest.engine).kernels(parse_options(manifest.options))
    approval = describe_build(spec.name, manifest, spec.hardware | manifest.toolchain | kernels, settings)
    approved_folder = Path(ReportSpec.read("report", workspace).approved_folder)
    verdict = Verdict.read(workspace.path(VERDICT))
    return Build(workspace, manifest, verdict, workspace.golden_folder(), approval, approved_folder, hashes)


def has_tasks(workspace: Workspace) -> bool:
    scores = workspace.path(TASK_SCORES)
    return scores.exists() and bool(read_json(scores))


def checked_outputs(workspace: Workspace) -> dict[str, str]:
    """The hashes in dvc.lock of what is shipped. Refuses any such output that is present with other content."""
    hashes = locked_outputs(set(map(workspace.stage, _SHIPPED_STAGES)))
    names = differing(hashes, OUTPUT_MEMO)
    if damaged := [name for name in names if distrust(name, hashes[name])]:
        stages = " ".join(map(workspace.stage, ("build", "golden", "report")))
        raise ArtifactError(
            f"{damaged[0]} is damaged, in DVC's cache too.",
            f"Run `dvc repro` to make it again, or `dvc pull --force {stages}` if it was pushed.",
        )
    if names:
        raise ArtifactError(
            f"{names[0]} is not from the run that dvc.lock records: it is another build's, or was edited.",
            "Run `dvc repro`. After a change of branch, `dvc checkout --force` is enough.",
        )
    return hashes


def changes_since(build: Build) -> list[str]:
    """What `dvc repro` would find changed among the user's settings and files.

    Code, libraries and hardware do not count, nor does a file that is absent: a clone may have only the outputs.
    """
    inputs = Inputs.read(build.workspace.path(INPUTS))
    changes = [change for change in inputs.changes(MEMO) if change.how != GONE]
    approved = [change for change in changes if change.path.is_relative_to(build.approved_folder)]
    if approved and _is_approved(build):
        changes = [change for change in changes if change not in approved]
    sections = changed_sections(inputs, build.workspace, environment=True)
    return [f"the settings under `{section}` have changed" for section in sections] + list(map(str, changes))


def _is_approved(build: Build) -> bool:
    """Whether the approved goldens are this build's own, so that its verdict cannot be the worse for them."""

    def hashes(folder: Path) -> dict[str, str]:
        return {name: sha256(path) for name, path in folder_files(folder).items()}

    with tempfile.TemporaryDirectory() as own:
        write_approved(build.golden, build.approval, Path(own))
        return hashes(Path(own)) == hashes(build.approved_folder)
