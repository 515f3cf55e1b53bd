"""Builds small models on each backend of an install, checks them, and writes down the versions and the results."""

import platform
import shutil
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pipeline import machine
from pipeline.console import log, noise_to
from pipeline.engines.base import Target
from pipeline.engines.building import build_engine
from pipeline.engines.opening import open_engine
from pipeline.engines.tensorrt_llm.client import WorkerError, scratch_folder
from pipeline.engines.tensorrt_llm.engine import ENGINE
from pipeline.engines.tensorrt_llm.install import Install, find_install
from pipeline.engines.tensorrt_llm.options import Options
from pipeline.errors import EnginesmithError, UnsupportedError
from pipeline.files import read_json, write_json
from pipeline.models.adapting import attach_adapters
from pipeline.models.loading import load_model
from pipeline.planning.composition import compose_params
from pipeline.planning.target import resolve_target
from pipeline.quantization import export
from pipeline.quantization.standalone import make_checkpoint
from pipeline.runtime.original import OriginalRunner
from pipeline.runtime.runner import Runner
from pipeline.settings import Config
from pipeline.trtllm_setup import contract, samples
from pipeline.trtllm_setup.host import driver_version

Status = Literal["passed", "failed", "not run"]
_LOG_LINES = 80
_RUNNER_CHECKS = {
    "logits": contract.check_logits,
    "adapters": contract.check_adapters,
    "batches": contract.check_batches,
    "words": contract.check_words,
    "beams": contract.check_beams,  # last, since the pytorch backend loads the model again for it
}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    family: str
    kv_heads: int
    format: str  # of the weights and of the KV cache
    adapters: tuple[tuple[str, ...], ...]  # the modules of each
    # Estimates: a few times what the format's rounding costs in a simulation on a CPU.
    max_kl: float
    max_gap: float
    served: bool


CASES = (
    Scenario(
        family="phi3",
        kv_heads=4,
        format="fp8",
        adapters=(("gate_up_proj",), ("qkv_proj", "o_proj"), ("down_proj",)),
        max_kl=0.1,
        max_gap=2.0,
        served=True,
    ),
    Scenario(
        family="llama",
        kv_heads=2,
        format="none",
        adapters=(("up_proj",), ("q_proj", "v_proj")),
        max_kl=1e-3,
        max_gap=0.1,
        served=False,
    ),
)


@dataclass(frozen=True, kw_only=True)
class Result:
    backend: str
    model: str
    check: str
    status: Status
    detail: str
    seconds: float
    log: list[str]  # after a failure, the end of TensorRT-LLM's log, or our own traceback


@dataclass(kw_only=True)
class Confirmation:
    versions: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    finished: bool = False

    @property
    def passed(self) -> bool:
        statuses = {result.status for result in self.results}
        return self.finished and "passed" in statuses and "failed" not in statuses

    def write(self, path: Path) -> None:
        write_json(path, asdict(self) | {"passed": self.passed})


def confirm(conf: Path, output: Path, backend: str | None = None) -> Confirmation:
    """`conf` holds the default settings. `output` is written after each check, so an interruption loses nothing."""
    _, options = _settings(conf, backend or "auto", "none")
    if missing := ENGINE.missing(options):
        raise UnsupportedError(missing[0].problem, missing[0].remedy)
    install = find_install(options)
    report = Confirmation(versions=_versions(install))
    report.write(output)
    scratch = scratch_folder()
    try:
        with noise_to(scratch / "libraries.log"):
            for case in CASES:
                sample = _make_sample(case, scratch / case.family, install)
                for name in [backend] if backend else install.backends:
                    _Trial(case, sample, name, report, output).run(conf)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    report.finished = True
    report.write(output)
    return report


def _versions(install: Install) -> dict[str, Any]:
    return {
        "enginesmith": machine.versions("enginesmith", "torch", "transformers", "nvidia-modelopt", "peft"),
        "tensorrt_llm": install.versions,
        "gpus": [asdict(gpu) for gpu in install.gpus],
        "driver": driver_version(),
        "platform": platform.platform(),
        "python": platform.python_version(),
    }


def _settings(conf: Path, backend: str, format: str) -> tuple[Config, Options]:
    overrides = ["recipe=none", "engine=tensorrt_llm", f"engine.backend={backend}", "engine.timing_cache=null"]
    overrides += [f"quantize={format}", f"quantize.kv_cache={format}"]
    config = Config.parse(compose_params(conf, overrides)[0])
    return config, Options.parse(config.engine, "engine.")


@dataclass(frozen=True, kw_only=True)
class _Sample:
    model: Path
    adapters: list[Path]
    judge: contract.Judge
    chats: contract.Chats


def _make_sample(case: Scenario, folder: Path, install: Install) -> _Sample:
    # Phi-3-mini's heads of 96 have no FP8 kernels from SM 100.
    head_dim = 96 if install.gpus[0].sm < 100 else 128
    model = samples.make_model(folder / "model", case.family, head_dim=head_dim, kv_heads=case.kv_heads)
    adapters = [samples.make_adapter(folder / modules[0], model, modules) for modules in case.adapters]
    original = OriginalRunner(attach_adapters(load_model(model, "float32"), adapters), [samples.END])
    names = tuple(" and ".join(modules) for modules in case.adapters)
    judge = contract.Judge(original=original, adapters=names, max_kl=case.max_kl, max_gap=case.max_gap)
    return _Sample(model=model, adapters=adapters, judge=judge, chats=contract.choose_chats(original))


class _Trial:
    """One case on one backend. Whatever fails is written down, and the rest goes on."""

    def __init__(self, case: Scenario, sample: _Sample, backend: str, report: Confirmation, output: Path) -> None:
        self.case = case
        self.sample = sample
        self.backend = backend
        self.report = report
        self.output = output
        self.engine = sample.model.with_name(f"{backend}-engine")
        self._runner: Runner | None = None

    def run(self, conf: Path) -> None:
        config, options = _settings(conf, self.backend, self.case.format)
        adapters = tuple(read_json(folder / "adapter_config.json") for folder in self.sample.adapters)
        try:
            target = resolve_target(config, options, read_json(self.sample.model / "config.json"), adapters)
        except UnsupportedError as error:  # such as FP8 on an older GPU
            self._note("build", "not run", error.problem, 0, [])
            return
        if not self._attempt("build", partial(self._build, target)):
            return
        try:
            for name, check in _RUNNER_CHECKS.items():
                self._attempt(name, partial(self._on_runner, check))
        finally:
            self._close()
        if self.case.served:
            judge = self.sample.judge
            chats = self.sample.chats
            self._attempt("trtllm-serve", partial(contract.check_server, self.engine, options.command, judge, chats))
            self._attempt("trtllm-bench", partial(contract.check_bench, self.engine, options.command))

    def _build(self, target: Target[Options]) -> str:
        requirements = ENGINE.requirements(target)
        job = export.CalibrateJob(
            model=self.sample.model,
            output=self.engine.with_name(f"{self.backend}-checkpoint"),
            recipe=target.recipe,
            windows=samples.token_rows([64] * 8, seed=0),
            requirements=requirements,
            dtype=requirements.dtype or "float32",
        )
        job.output.mkdir()
        self.engine.mkdir()
        calibrate = export.calibrate if requirements.unified else ENGINE.calibrate
        make_checkpoint(job, samples.make_tokenizer(), (samples.END, self.sample.chats.end), calibrate)
        build_engine(job.output, self.engine, target.options, target.limits, self.sample.adapters)
        return "The checkpoint matches its recipe, and the engine loads."

    def _on_runner(self, check: Callable[[Runner, contract.Judge], str]) -> str:
        self._runner = self._runner or open_engine(self.engine)
        try:
            return check(self._runner, self.sample.judge)
        except WorkerError:
            self._close()  # the next check starts another worker
            raise

    def _close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None

    def _attempt(self, name: str, check: Callable[[], str]) -> bool:
        start = time.monotonic()
        try:
            detail = check()
        except Exception as error:  # a bug of ours is worth reporting too
            problem = error.problem if isinstance(error, EnginesmithError) else repr(error)
            self._note(name, "failed", problem, time.monotonic() - start, _evidence(error))
            return False
        self._note(name, "passed", detail, time.monotonic() - start, [])
        return True

    def _note(self, check: str, status: Status, detail: str, seconds: float, lines: list[str]) -> None:
        model = f"{self.case.family}-{self.case.format}"
        log.info("%-9s%-12s%-14s%-9s%s", self.backend, model, check, status, detail)
        result = Result(
            backend=self.backend,
            model=model,
            check=check,
            status=status,
            detail=detail,
            seconds=round(seconds, 1),
            log=lines,
        )
        self.report.results.append(result)
        self.report.write(self.output)


def _evidence(error: Exception) -> list[str]:
    if isinstance(error, WorkerError) and error.log:
        return error.log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
    return [] if isinstance(error, EnginesmithError) else "".join(traceback.format_exception(error)).splitlines()
