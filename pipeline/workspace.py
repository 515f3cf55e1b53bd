"""The paths of a project, relative to its root, and how a stage reads its spec and publishes its output."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipeline.files import read_json, staged

if TYPE_CHECKING:
    from pipeline.specs import Spec

S = TypeVar("S", bound="Spec")

CONF = Path("conf")
PARAMS = Path("params.yaml")
ARTIFACTS = Path("artifacts")
SPECS = ARTIFACTS / "specs"
OVERRIDES = SPECS / "overrides.json"
REVISIONS = SPECS / "revisions.json"
INPUTS = SPECS / "inputs.lock"
MODEL = ARTIFACTS / "model"
ADAPTERS = ARTIFACTS / "adapters"
CHECKPOINT = ARTIFACTS / "checkpoint"
REFERENCE = ARTIFACTS / "reference"
ENGINE = ARTIFACTS / "engine"
GOLDEN = ARTIFACTS / "golden"
QUALITY = ARTIFACTS / "metrics/quality.json"
SPEED = ARTIFACTS / "metrics/speed.json"
VERDICT = ARTIFACTS / "metrics/verdict.json"
KL_PLOT = ARTIFACTS / "plots/kl.json"
LAYER_PLOT = ARTIFACTS / "plots/layers.json"
REPORT = ARTIFACTS / "report"
SUMMARY = REPORT / "summary.txt"
LOGS = ARTIFACTS / "logs"
WORK = ARTIFACTS / ".work"  # unfinished outputs
MEMO = Path(".dvc/tmp/enginesmith")
OUTPUT_MEMO = MEMO / "outputs"
# What DVC deletes before it runs each stage, as in dvc.yaml.
OUTPUTS = {
    "download": (MODEL,),
    "adapters": (ADAPTERS,),
    "quantize": (CHECKPOINT,),
    "reference": (REFERENCE,),
    "build": (ENGINE,),
    "golden": (GOLDEN,),
    "evaluate": (QUALITY, KL_PLOT, LAYER_PLOT),
    "benchmark": (SPEED,),
    "report": (REPORT, VERDICT),
}
DISPOSABLE = (*(path for paths in OUTPUTS.values() for path in paths), WORK)


def shipped_project() -> Path:
    """The project that `init` copies. A checkout is one itself, and the wheel carries its parts; see pyproject.toml."""
    package = Path(__file__).parent
    return package / "template" if (package / "template").is_dir() else package.parent


def read_spec(stage: str, kind: type[S]) -> S:
    return kind.parse(read_json(SPECS / f"{stage}.json"))


def adapter_folders(mode: str) -> list[Path]:
    """`mode` is `merged` or `runtime`."""
    return [ADAPTERS / mode / str(uid) for uid in range(read_json(ADAPTERS / mode / "index.json")["count"])]


def golden_folder() -> Path:
    """The one folder under `golden/`, whatever the model's name."""
    return next(path for path in GOLDEN.iterdir() if path.is_dir())


@contextmanager
def output(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` when the block succeeds, so no partial output passes for whole."""
    with staged(folder, WORK / folder.name) as scratch:
        try:
            yield scratch
        except Exception as error:
            # Native writers report a full disk in their own words, or only by a short file.
            if shutil.disk_usage(scratch).free < 1 << 16:
                raise OSError(errno.ENOSPC, "No space left on device") from error
            raise
