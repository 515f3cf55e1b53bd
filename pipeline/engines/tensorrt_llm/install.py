"""What TensorRT-LLM's own interpreter finds: versions, GPUs and programs."""

import re
from dataclasses import dataclass, field
from functools import cache

from packaging.version import Version

from pipeline.console import log
from pipeline.engines.tensorrt_llm.client import Worker, WorkerError, resolve_command
from pipeline.engines.tensorrt_llm.options import Backend, Options
from pipeline.machine import Gpu

INSTALL = "enginesmith tensorrt-llm install"
TESTED = ((1, 2), (1, 3), (1, 4))
TOOLS = ("trtllm-build", "trtllm-serve", "trtllm-bench", "trtllm-eval")


@dataclass(frozen=True, kw_only=True)
class Install:
    versions: dict[str, str] = field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    programs: dict[str, str] = field(default_factory=dict)  # name: path
    absence: str | None = None  # why TensorRT-LLM cannot be used, if so

    @property
    def version(self) -> str:
        return self.versions.get("tensorrt_llm", "missing")

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The default comes first."""
        return backends_of(self.version)

    def at_least(self, version: str) -> bool:
        return self.absence is None and Version(self.version) >= Version(version)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def backends_of(version: str) -> tuple[Backend, ...]:
    if _release(version) < (1, 2):
        return ("tensorrt",)
    return ("tensorrt", "pytorch") if _release(version) < (1, 3) else ("pytorch",)


def find_install(options: Options) -> Install:
    return _probe_once(resolve_command(options.command), options.mpirun[0])


def backend_of(options: Options) -> Backend:
    return find_install(options).backends[0] if options.backend == "auto" else options.backend


def probe(command: tuple[str, ...], mpirun: str = "mpirun") -> Install:
    try:
        with Worker(command, exactly=True) as worker:
            found = worker.start("probe", {"programs": [*TOOLS, mpirun]})
    except WorkerError as error:
        return Install(absence=error.problem)
    if "tensorrt_llm" not in found["versions"]:
        return Install(absence=f"{command[-1]} has no such package.")
    gpus = tuple(Gpu(**gpu) for gpu in found["gpus"])
    install = Install(versions=found["versions"], gpus=gpus, programs=found["programs"])
    if _release(install.version) not in TESTED:
        log.warning(
            "TensorRT-LLM %s is untested. The tested versions are %s, each by its source and on a stand-in. "
            "Run `enginesmith tensorrt-llm confirm` to check yours.",
            install.version,
            ", ".join(f"{major}.{minor}" for major, minor in TESTED),
        )
    return install


_probe_once = cache(probe)
