"""Rough needs of a plan, to warn before a job that will not fit."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import machine
from pipeline.engines.base import Target
from pipeline.engines.registry import engine
from pipeline.graph import CACHED
from pipeline.planning.plan import Plan
from pipeline.workspace import CALIBRATED, ENGINE, MODEL, RECORDING

_GB = 1e9
_LESS_MEMORY = (
    "Quantizing on a CPU takes the whole model in float32, so it needs a GPU or a larger machine. "
    "For the later stages, set reference.dtype=bfloat16 and benchmark.baseline=false."
)
_LESS_DISK = (
    "Free some space. `dvc gc --all-commits --all-experiments --dry` lists the cached builds that nothing refers to. "
    "On a cache that projects share, add --projects."
)
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Estimate:
    disk_gb: float
    memory_gb: float
    gpu_gb: float


def engine_bytes(target: Target[Any]) -> float:
    """Norms, biases and the tokenizer are left out."""
    model = target.model
    recipe = target.recipe
    floats = 4 if target.options.strict and model.dtype == "float32" else 2
    table = model.vocab * model.hidden
    rounded = sum(block.parameters(active=False) for block in model.blocks) or model.parameters - table * (
        2 - model.tied
    )
    body = rounded * (recipe.scheme.bytes_per_weight or floats)
    return (
        body + table * (recipe.head_scheme.bytes_per_weight or floats) + (model.parameters - rounded - table) * floats
    )


def estimate_whole(target: Target[Any]) -> Estimate:
    """For a first run, with the original model in float32 on the CPU. It needs no plan, and so no weights."""
    held = {"cpu": 4.0 * target.model.parameters, "cuda": 0.0}
    held[engine(target.options.name).device(target.options)] += _running_bytes(target)
    return Estimate(sum(_sizes(target).values()) / _GB, _peak_gb(held["cpu"]), _peak_gb(held["cuda"]))


def estimate(plan: Plan, stages: Collection[str]) -> Estimate:
    """For the `stages` that will run."""
    target = plan.target
    model = target.model
    stored = _BYTES.get(model.dtype, 4)
    sizes = _sizes(target)
    disk = 0.0
    peaks = {"cpu": 0.0, "cuda": 0.0}
    for stage in (CACHED[name] for name in stages):
        disk += sum(sizes.get(path, 0) for path in stage.writes)
        held = dict.fromkeys(peaks, 0.0)
        if original := plan.specs[stage.name].loads():
            held[original.device] += model.parameters * _BYTES.get(original.dtype, stored)
        if stage.holds_engine:
            held[engine(target.options.name).device(target.options)] += _running_bytes(target)
        peaks |= {device: max(peaks[device], _peak_gb(size)) for device, size in held.items()}
    return Estimate(disk / _GB, peaks["cpu"], peaks["cuda"])


def _peak_gb(held_bytes: float) -> float:
    """A stage peaks at about 1.3 times what it holds, plus 1 GB."""
    return 1.3 * held_bytes / _GB + 1 if held_bytes else 0


def _running_bytes(target: Target[Any]) -> float:
    limits = target.limits
    tokens = limits.max_seq_len * limits.max_batch_size * limits.max_beam_width
    return engine_bytes(target) + 2 * target.model.cache_width * tokens


def _sizes(target: Target[Any]) -> dict[Path, float]:
    """The checkpoint and the reference are mostly links to the calibrated weights and the recording."""
    model = target.model
    published = {"FP8": 1, "MXFP4": 0.6}.get(model.published_as or "", _BYTES.get(model.dtype, 4))
    head = 4 * model.vocab * model.hidden
    states = 4 * model.hidden * target.config.evaluate.size * target.config.evaluate.length
    return {
        MODEL: model.parameters * published,
        CALIBRATED: engine_bytes(target) + 2 * head,
        RECORDING: head + states if target.config.reference.enabled else 0,
        ENGINE: engine_bytes(target),
    }


def shortages(needed: Estimate, folder: Path) -> Iterator[str]:
    import psutil

    gpu = machine.gpus()[0].memory_mb * 1e6 if machine.gpus() else 0
    for what, need, have, remedy in (
        ("disk", needed.disk_gb, shutil.disk_usage(folder).free, _LESS_DISK),
        ("memory", needed.memory_gb, psutil.virtual_memory().available, _LESS_MEMORY),
        ("GPU memory", needed.gpu_gb, gpu, "Set reference.dtype=bfloat16, or reference.device=cpu."),
    ):
        # No GPU at all is not a shortage: the engine's library may run on another host's, or refuse by itself.
        if need > have / _GB and (gpu or what != "GPU memory"):
            yield f"This needs about {need:.1f} GB of {what}, and {have / _GB:.1f} GB is available. {remedy}"
