"""Facts about this machine, found without importing the libraries that they concern."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.containers import cpu_quota
from pipeline.errors import UnsupportedError
from pipeline.records import Record, optional

_VECTOR_FLAGS = re.compile(r"avx2|avx512f|avx512_(vnni|bf16|fp16)|avx_vnni|amx_(bf16|int8)|asimd(dp|hp)|sve2?|i8mm")


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int  # compute capability, as in 90 for 9.0
    memory_mb: int


class Hardware(Record):
    """What computes, as cache keys, manifests and approvals record it."""

    device: str  # `cpu` or `cuda`
    name: str | None = optional()  # of the GPU, or as `cpu` gives it; None for files that run on any processor
    sm: str | None = optional()

    @property
    def extensions(self) -> set[str]:
        """A processor's architecture and vector extensions."""
        return set((self.name or "").rpartition("(")[2].rstrip(")").split())


@cache
def version(distribution: str) -> str | None:
    """The installed version, or None."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions(*distributions: str) -> dict[str, str]:
    return {name: version(name) or "missing" for name in distributions}


@cache
def cpu() -> str:
    """The processor and the vector extensions that choose its kernels, and so its rounding."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0] if info.exists() else ""
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    flags = sorted(filter(_VECTOR_FLAGS.fullmatch, fields.get("flags", fields.get("Features", "")).split()))
    name = fields.get("model name") or platform.processor() or "CPU"
    return f"{name} ({' '.join([platform.machine(), *flags])})"


def cores() -> int:
    """Logical processors that this process may keep busy."""
    return min(_allowed_cores(), cpu_quota() or sys.maxsize)


def thread_limit() -> int | None:
    """What `OMP_NUM_THREADS` or a container's quota asks for. None leaves the choice to each library."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return cores() if cores() < _allowed_cores() else None


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def gpus() -> tuple[Gpu, ...]:
    """The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves to this process."""
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        return ()
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError:
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = [name.strip() for name in visible.split(",") if name.strip()]
        handles = [
            handle
            for name in wanted
            for index, handle in enumerate(handles)
            if name == str(index) or nvml.nvmlDeviceGetUUID(handle).startswith(name)
        ]
    found = []
    for handle in handles:
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total // 10**6
        found.append(Gpu(nvml.nvmlDeviceGetName(handle), major * 10 + minor, memory))
    return tuple(found)


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return re.search(r"^cuda\b.*= *['\"]", Path(spec.origin).with_name("version.py").read_text(), re.M) is not None


def torch_device(requested: str, key: str) -> str:
    """Resolve `auto` to `cuda` or `cpu`. `key` names the setting in the error."""
    usable = bool(gpus()) and torch_has_cuda()
    if requested == "cuda" and not usable:
        lack = "torch is a CPU-only build" if gpus() else "this machine shows no NVIDIA GPU"
        raise UnsupportedError(f"{key}=cuda, but {lack}.", f"Set {key}=cpu, or use a GPU host with a CUDA torch.")
    return requested if requested != "auto" else "cuda" if usable else "cpu"


def hardware(device: str) -> Hardware:
    if device == "cuda":
        return Hardware(device="cuda", name=gpus()[0].name, sm=str(gpus()[0].sm))
    return Hardware(device="cpu", name=cpu())


def install_command(extra: str | None, *distributions: str) -> str:
    """One that works where the user is. Only a clone of Enginesmith has the Makefile."""
    if extra and Path("Makefile").is_file() and Path("pipeline").is_dir():
        return f"make install EXTRAS={extra}"
    return shlex.join([sys.executable, "-m", "pip", "install", *distributions])
