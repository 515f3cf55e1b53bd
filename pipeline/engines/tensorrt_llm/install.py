"""What TensorRT-LLM's own interpreter finds: versions, GPUs and programs."""

import re
from dataclasses import dataclass, field
from functools import cache

from pipeline.engines.tensorrt_llm.client import Worker, WorkerError, resolve_command
from pipeline.engines.tensorrt_llm.settings import Backend, Options
from pipeline.machine import Gpu

INSTALL = "make tensorrt-llm"


@dataclass(frozen=True, kw_only=True)
class Install:
    versions: dict[str, str] = field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    programs: tuple[str, ...] = ()
    absence: str | None = None  # why TensorRT-LLM cannot be used, if so

    @property
    def version(self) -> str:
        return self.versions.get("tensorrt_llm", "missing")

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The default comes first."""
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        return ("tensorrt",) if release < (1, 2) else ("tensorrt", "pytorch") if release < (1, 3) else ("pytorch",)


def find_install(options: Options) -> Install:
    return _probe(resolve_command(options.command), options.mpirun[0])


def backend_of(options: Options) -> Backend:
    return find_install(options).backends[0] if options.backend == "auto" else options.backend


@cache
def _probe(command: tuple[str, ...], mpirun: str) -> Install:
    try:
        with Worker(command) as worker:
            found = worker.start("probe", {"programs": ["trtllm-build", mpirun]})
    except WorkerError as error:
        return Install(absence=error.problem)
    if "tensorrt_llm" not in found["versions"]:
        return Install(absence=f"{command[-1]} has no such package.")
    gpus = tuple(Gpu(**gpu) for gpu in found["gpus"])
    return Install(versions=found["versions"], gpus=gpus, programs=tuple(found["programs"]))
