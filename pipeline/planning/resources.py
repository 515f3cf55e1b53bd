"""Holds what the stages need to what this machine has, before any of them runs."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from pipeline.engines.base import Target
from pipeline.errors import UnsupportedError
from pipeline.files import folder_files
from pipeline.graph import CACHED
from pipeline.memory import GB, allowed_bytes, machine_bytes
from pipeline.planning.needs import Need, Needs, gpu_bytes
from pipeline.workspace import Workspace

_LESS_DISK = (
    "Free some space. `dvc gc --all-commits --all-experiments --dry` lists the cached builds that nothing refers to. "
    "On a cache that projects share, add --projects."
)
# What lowers the need of a stage, while it runs the model in torch.
_LESS_FOR_THE_MODEL = {
    "calibrate": "lower quantize.calib.size",
    "quantize": "set quantize.head=none",
    "evaluate": "set reference.dtype=bfloat16, or lower evaluate.far_length",
}
_LESS_FOR_THE_ENGINE = (
    "Choose a smaller format with `quantize`, or lower engine.max_seq_len, engine.max_batch_size or "
    "engine.max_beam_width."
)


@dataclass(frozen=True)
class Estimate:
    """Of some stages, run one after another."""

    stages: dict[str, Need]

    @classmethod
    def of(cls, target: Target[Any], stages: Collection[str] = CACHED) -> "Estimate":
        needs = Needs(target)
        return cls({name: needs.of(name) for name in CACHED if name in stages})

    @property
    def memory_gb(self) -> float:
        """The least that will do."""
        return max((need.memory - need.elastic for need in self.stages.values()), default=0) / GB

    @property
    def gpu_gb(self) -> float:
        return max((need.gpu for need in self.stages.values()), default=0) / GB

    @property
    def disk_gb(self) -> float:
        needs = self.stages.values()
        kept = accumulate(need.disk for need in needs)
        return max((size + need.scratch for size, need in zip(kept, needs, strict=True)), default=0) / GB

    def table(self) -> str:
        """In GB, for the stages that need much of anything."""
        rows = [f"  {'stage':<16}{'memory':>7}{'GPU':>7}{'disk':>7}"]
        for name, need in self.stages.items():
            if max(figures := (need.memory, need.gpu, need.disk + need.scratch)) > GB / 2:
                rows.append(f"  {name:<16}" + "".join(f"{figure / GB:>7.1f}" for figure in figures))
        return "\n".join(rows)


def require_room(target: Target[Any], stages: Collection[str], workspace: Workspace) -> None:
    """Refuses the first of `stages` that cannot fit, and names the key to change."""
    setting = target.config.resources.max_memory_gb
    allowed = allowed_bytes(setting)
    whole = max(machine_bytes(), allowed)  # a number above the machine's own says that it has swap
    for name, need in Estimate.of(target, stages).stages.items():
        less = _LESS_FOR_THE_MODEL.get(name, "set reference.dtype=bfloat16")
        if need.model > allowed:
            raise _short(
                name,
                need.model,
                f"memory, and resources.max_memory_gb={setting} allows {allowed / GB:.1f}",
                f"Raise resources.max_memory_gb, or {less}.",
            )
        if (least := need.memory - need.elastic) > whole:
            swap = " To let it swap, set resources.max_memory_gb above that need."
            raise _short(name, least, f"memory, and this machine has {whole / GB:.1f}", _LESS_FOR_THE_ENGINE + swap)
        # No GPU at all is no shortage: the engine's library may run on another host's, or refuse by itself.
        if need.gpu > gpu_bytes() > 0:
            device = "quantize.device" if name == "calibrate" else "reference.device"
            remedy = f"Set {device}=cpu, or {less}." if need.model else ""
            remedy += f" {_LESS_FOR_THE_ENGINE}" if name == "evaluate" or not need.model else ""
            raise _short(name, need.gpu, f"GPU memory, and the GPU has {gpu_bytes() / GB:.1f}", remedy.strip())
    # The hub's cache may have the model already, and may lie on another disk.
    disk = Estimate.of(target, set(stages) - {"download"}).disk_gb
    reused = sum(path.stat().st_size for path in folder_files(workspace.finished_layers).values())
    if disk > (free := (shutil.disk_usage(Path.cwd()).free + reused) / GB):
        raise UnsupportedError(f"This build needs about {disk:.1f} GB of disk, and {free:.1f} GB is free.", _LESS_DISK)


def _short(stage: str, need: float, shortage: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"The stage {stage} needs about {need / GB:.1f} GB of {shortage}.", remedy)
