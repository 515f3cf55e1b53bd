"""The paths of a project, relative to its root, and how a stage reads its spec and publishes its output."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
MODEL = ARTIFACTS / "model"
ADAPTERS = ARTIFACTS / "adapters"
WEIGHTS = MODEL / "weights.json"  # changes only when the network does, and not with its tokenizer
MERGED_ADAPTERS = ADAPTERS / "merged"
# What lies between two stages only so that each is cached apart.
CALIBRATION_TOKENS = ARTIFACTS / "intermediate/calibration.npy"
EVALUATION_TOKENS = ARTIFACTS / "intermediate/evaluation.npy"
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


def configured_run_time(engine: Path) -> dict[str, Any]:
    """The run-time options of a project's own engine. No build depends on them, so its manifest lacks them."""
    engine = engine.resolve()
    spec = engine.parent / SPECS.name / "golden.json"
    return read_json(spec).get("run_time", {}) if engine.name == ENGINE.name and spec.exists() else {}


def adapter_folders(mode: str) -> list[Path]:
    """`mode` is `merged` or `runtime`."""
    return [ADAPTERS / mode / str(uid) for uid in range(read_json(ADAPTERS / mode / "index.json")["count"])]


def first_adapter() -> Path:
    return (adapter_folders("merged") + adapter_folders("runtime"))[0]


def golden_folder() -> Path:
    """The one folder under `golden/`, whatever the model's name."""
    return next(path for path in GOLDEN.iterdir() if path.is_dir())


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
