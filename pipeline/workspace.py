"""The paths of a project, relative to its root, and how a stage publishes its output."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.files import read_json, staged

CONF = Path("conf")
PIPELINE = Path("dvc.yaml")
PARAMS = Path("params.yaml")
ARTIFACTS = Path("artifacts")
SPECS = ARTIFACTS / "specs"
OVERRIDES = SPECS / "overrides.json"
REVISIONS = SPECS / "revisions.json"
INPUTS = SPECS / "inputs.lock"
RESOURCES = SPECS / "resources.json"  # no stage depends on it, since it changes no result
MODEL = ARTIFACTS / "model"
ADAPTERS = ARTIFACTS / "adapters"
WEIGHTS = MODEL / "weights.json"  # changes only when the network does, and not with its tokenizer
MERGED_ADAPTERS = ADAPTERS / "merged"
# What lies between two stages only so that each is cached apart.
CALIBRATION_TOKENS = ARTIFACTS / "intermediate/calibration.npy"
EVALUATION_TOKENS = ARTIFACTS / "intermediate/evaluation.npy"
ASSISTANT_MASK = ARTIFACTS / "intermediate/assistant.npy"  # which evaluation tokens an assistant wrote
TEXT_WARNINGS = ARTIFACTS / "intermediate/text-warnings.json"
CALIBRATED = ARTIFACTS / "intermediate/calibrated"
RECORDING = ARTIFACTS / "intermediate/recording"
TASK_REFERENCE = ARTIFACTS / "intermediate/tasks"
CHECKPOINT = ARTIFACTS / "checkpoint"
REFERENCE = ARTIFACTS / "reference"
ENGINE = ARTIFACTS / "engine"
GOLDEN = ARTIFACTS / "golden"
TASKS = ARTIFACTS / "tasks"
QUALITY = ARTIFACTS / "metrics/quality.json"
SPEED = ARTIFACTS / "metrics/speed.json"
TASK_SCORES = ARTIFACTS / "metrics/tasks.json"
VERDICT = ARTIFACTS / "metrics/verdict.json"
KL_PLOT = ARTIFACTS / "plots/kl.json"
LAYER_PLOT = ARTIFACTS / "plots/layers.json"
REPORT = ARTIFACTS / "report"
SUMMARY = REPORT / "summary.txt"
LOGS = ARTIFACTS / "logs"
WORK = ARTIFACTS / ".work"  # unfinished outputs
MEMO = Path(".dvc/tmp/enginesmith")
OUTPUT_MEMO = MEMO / "outputs"
TARGET_CONFIGS = CONF / "target"
TARGETS = ARTIFACTS / "targets"
OVERVIEW = TARGETS / "index.html"
DEFAULT_TARGET = "default"  # what commands call the unnamed target


@dataclass(frozen=True)
class Workspace:
    """Where one target's stages read and write. The paths above are the unnamed target's."""

    target: str | None = None

    @classmethod
    def named(cls, name: str) -> "Workspace":
        return cls(None if name == DEFAULT_TARGET else name)

    @property
    def name(self) -> str:
        return self.target or DEFAULT_TARGET

    def path(self, usual: Path) -> Path:
        """One `configure` writes the specs of all targets, so those lie inside its output."""
        if self.target is None:
            return usual
        if usual.is_relative_to(SPECS):
            return SPECS / TARGETS.name / self.target / usual.relative_to(SPECS)
        return TARGETS / self.target / usual.relative_to(ARTIFACTS)

    def stage(self, name: str) -> str:
        """As dvc.yaml calls it. A target's gate has the target's name, so `dvc repro NAME` builds it alone."""
        if self.target is None:
            return name
        return self.target if name == "gate" else f"{self.target}-{name}"

    def spec(self, stage: str) -> Path:
        return self.path(SPECS / f"{stage}.json")

    @property
    def refusal(self) -> Path:
        """Exists while `configure` finds that this machine cannot build the target."""
        return WORK / "refused" / f"{self.name}.json"

    @property
    def finished_layers(self) -> Path:
        """Of a calibration that was stopped."""
        return WORK / f"layers-{self.name}"

    def adapter_folders(self, mode: str) -> list[Path]:
        """`mode` is `merged` or `runtime`."""
        folder = self.path(ADAPTERS) / mode
        return [folder / str(uid) for uid in range(read_json(folder / "index.json")["count"])]

    def first_adapter(self) -> Path:
        return (self.adapter_folders("merged") + self.adapter_folders("runtime"))[0]

    def golden_folder(self) -> Path:
        """The one folder under `golden/`, whatever the model's name."""
        return next(path for path in self.path(GOLDEN).iterdir() if path.is_dir())


UNNAMED = Workspace()


def configured_run_time(engine: Path) -> dict[str, Any]:
    """The run-time options of a project's own engine. No build depends on them, so its manifest lacks them."""
    engine = engine.resolve()
    for workspace in (UNNAMED, Workspace(engine.parent.name)):
        own = workspace.path(ENGINE)
        if engine.parts[-len(own.parts) :] == own.parts:
            spec = engine.parents[len(own.parts) - 1] / workspace.spec("golden")
            return read_json(spec).get("run_time", {}) if spec.exists() else {}
    return {}


@contextmanager
def output(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` when the block succeeds, so no partial output passes for whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staged(folder, WORK / folder.name) as scratch:
        try:
            yield scratch
        except Exception as error:
            # Native writers report a full disk in their own words, or only by a short file.
            if shutil.disk_usage(scratch).free < 1 << 16:
                raise OSError(errno.ENOSPC, "No space left on device") from error
            raise
