"""Rough needs of a plan, to warn before a job that will not fit."""

import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline import machine
from pipeline.engines.registry import engine
from pipeline.planning.plan import Plan
from pipeline.specs import BenchmarkSpec, QuantizeSpec, ReferenceSpec

_GB = 1e9
_LESS_MEMORY = (
    "Quantizing on a CPU takes the whole model in float32, so it needs a GPU or a larger machine. "
    "For the later stages, set reference.dtype=bfloat16 and benchmark.baseline=false."
)
_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Estimate:
    disk_gb: float
    memory_gb: float
    gpu_gb: float


def estimate(plan: Plan, stages: Collection[str]) -> Estimate:
    """For the `stages` that will run. A stage peaks at about 1.3 times the model in its compute type, plus 1 GB."""
    target, quantize, reference = plan.target, plan.specs["quantize"], plan.specs["reference"]
    assert isinstance(quantize, QuantizeSpec) and isinstance(reference, ReferenceSpec)
    model = target.model
    stored = _BYTES.get(model.dtype, 4)
    packed = model.parameters * (target.recipe.scheme.bytes_per_weight or stored)
    head = 4 * model.vocab * model.hidden
    disk = {"download": model.parameters * stored, "quantize": packed + 2 * head, "build": packed + head}
    cache = (
        2 * model.cache_width * target.limits.max_seq_len * target.limits.max_batch_size * target.limits.max_beam_width
    )
    loads = {
        "quantize": (quantize.device, model.parameters * (stored if quantize.device == "cuda" else 4)),
        "build": (engine(target.options.name).device(target.options), packed + cache),
    }
    if work := reference.work:
        disk["reference"] = head + 4 * model.hidden * work.text.settings.size * work.text.settings.length
        loads["reference"] = loads["evaluate"] = (work.device, model.parameters * _BYTES[work.dtype])
    if isinstance(timing := plan.specs["benchmark"], BenchmarkSpec) and timing.benchmark.baseline:
        baseline = model.parameters * (2 if timing.device == "cuda" else 4)
        loads["benchmark"] = (timing.device, baseline + packed + cache)

    def peak(device: str) -> float:
        sizes = (size for stage, (where, size) in loads.items() if stage in stages and where == device)
        return max((1.3 * size / _GB + 1 for size in sizes), default=0)

    return Estimate(sum(size for stage, size in disk.items() if stage in stages) / _GB, peak("cpu"), peak("cuda"))


def shortages(needed: Estimate, folder: Path) -> Iterator[str]:
    import psutil

    gpu = machine.gpus()[0].memory_mb * 2**20 if machine.gpus() else 0
    for what, need, have, remedy in (
        ("disk", needed.disk_gb, shutil.disk_usage(folder).free, "Free some space; `dvc gc -w` drops other builds."),
        ("memory", needed.memory_gb, psutil.virtual_memory().available, _LESS_MEMORY),
        ("GPU memory", needed.gpu_gb, gpu, "Set reference.dtype=bfloat16, or reference.device=cpu."),
    ):
        # No GPU at all is not a shortage: the engine's library may run on another host's, or refuse by itself.
        if need > have / _GB and (gpu or what != "GPU memory"):
            yield f"This needs about {need:.1f} GB of {what}, and {have / _GB:.1f} GB is available. {remedy}"
