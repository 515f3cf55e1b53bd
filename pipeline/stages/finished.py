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
    golden_folder,
)

_SHIPPED_STAGES = ("build", "golden", "evaluate", "tasks", "benchmark", "report")


@dataclass(frozen=True)
class Build:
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


def finished_build() -> Build:
    """Refuses a workspace whose engine, goldens, metrics and verdict are not all from one run."""
    if not Path(LOCK).exists():
        raise ArtifactError("Nothing has been built here.", "Run `dvc repro` at the top of a project.")
    hashes = checked_outputs()
    if stage := unfinished_stage(read_workspace):
        raise ArtifactError(f"The last run did not finish: {stage} is out of date.", "Run `dvc repro`.")
    needed = {"build": ENGINE, "golden": GOLDEN, "report": REPORT} | ({"tasks": TASKS} if has_tasks() else {})
    if absent := [folder for folder in needed.values() if not folder.is_dir()]:
        raise ArtifactError(f"{absent[0]} is missing.", f"Run `dvc pull {' '.join(needed)}`, or `dvc repro`.")
    spec = GoldenSpec.read("golden")
    manifest = read_manifest(ENGINE).with_options(spec.run_time)
    settings = spec.golden.plain() | {"conversation": spec.conversation and spec.conversation.plain()}
    kernels = engine(manifest.engine).kernels(parse_options(manifest.options))
    approval = describe_build(spec.name, manifest, spec.hardware | manifest.toolchain | kernels, settings)
    approved_folder = Path(ReportSpec.read("report").approved_folder)
    return Build(manifest, Verdict.read(VERDICT), golden_folder(), approval, approved_folder, hashes)


def has_tasks() -> bool:
    return TASK_SCORES.exists() and bool(read_json(TASK_SCORES))


def checked_outputs() -> dict[str, str]:
    """The hashes in dvc.lock of what is shipped. Refuses any such output that is present with other content."""
    hashes = locked_outputs(_SHIPPED_STAGES)
    names = differing(hashes, OUTPUT_MEMO)
    if damaged := [name for name in names if distrust(name, hashes[name])]:
        raise ArtifactError(
            f"{damaged[0]} is damaged, in DVC's cache too.",
            "Run `dvc repro` to make it again, or `dvc pull --force build golden report` if it was pushed.",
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
    inputs = Inputs.read(INPUTS)
    changes = [change for change in inputs.changes(MEMO) if change.how != GONE]
    approved = [change for change in changes if change.path.is_relative_to(build.approved_folder)]
    if approved and _is_approved(build):
        changes = [change for change in changes if change not in approved]
    sections = changed_sections(inputs, environment=True)
    return [f"the settings under `{section}` have changed" for section in sections] + list(map(str, changes))


def _is_approved(build: Build) -> bool:
    """Whether the approved goldens are this build's own, so that its verdict cannot be the worse for them."""

    def hashes(folder: Path) -> dict[str, str]:
        return {name: sha256(path) for name, path in folder_files(folder).items()}

    with tempfile.TemporaryDirectory() as own:
        write_approved(build.golden, build.approval, Path(own))
        return hashes(Path(own)) == hashes(build.approved_folder)
