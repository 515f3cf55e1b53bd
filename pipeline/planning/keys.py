"""The spec of each stage. A spec holds all that can change the stage's output, and no more."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pipeline import machine, specs
from pipeline.engines.base import ON_DEMAND, Target
from pipeline.engines.registry import engine
from pipeline.errors import InputError, UnsupportedError
from pipeline.files import folder_files
from pipeline.graph import CACHED
from pipeline.models.family import family_modules
from pipeline.planning.approvals import approved_folder, stray_goldens
from pipeline.planning.budgets import resolve_budget
from pipeline.planning.code import Code, data_digests
from pipeline.planning.needs import Needs
from pipeline.planning.pins import Pinned, Pins
from pipeline.planning.task_sources import pin_tasks, task_libraries
from pipeline.planning.thresholds import resolve_thresholds
from pipeline.sources.locations import locate
from pipeline.text import tokenizer_import
from pipeline.text.prompts import read_prompts, read_turns
from pipeline.workspace import Workspace

_MODELLING = ("torch", "transformers")
_TOKENIZING = ("transformers", "tokenizers")
# These choose the threads or the kernels of an engine or of torch.
_SPEED_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
)


class Keys:
    """It has a method for each cached stage, by that stage's name."""

    def __init__(
        self,
        name: str,
        target: Target[Any],
        model: Pinned,
        adapters: list[Pinned],
        pins: Pins,
        warnings: Sequence[str],
        workspace: Workspace,
    ) -> None:
        self._workspace = workspace
        self._name = name
        self._warnings = warnings
        self._target = target
        self._model = model
        self._pins = pins
        self._code = Code(pins.memo, ON_DEMAND)
        self._config = config = target.config
        self._options = target.options
        self._engine = engine(target.options.name)
        self._run_time = target.options.run_time()
        repositories = tuple(adapter.repository for adapter in adapters)
        self._merged = repositories if config.lora.mode == "merged" else ()
        self._runtime = repositories if config.lora.mode == "runtime" else ()
        self._modelling = (*_MODELLING, "peft") if adapters else _MODELLING
        self._adapter_tokenizer = config.lora.tokenizer == "adapter"
        self._tokenizer = specs.TokenizerSettings(
            prompt_template=config.model.prompt_template,
            end_tokens=config.model.end_tokens,
            trust_remote_code=config.model.trust_remote_code,
            template_vars=config.model.template_vars or None,
        )
        self._reference = None
        if config.reference.enabled:
            device = machine.torch_device(config.reference.device, "reference.device")
            self._reference = self._original(config.reference.dtype, device)
        read_prompts(config.golden.prompts)
        self._prompts_sha256 = pins.data(config.golden.prompts)
        self._suite = pin_tasks(config.tasks, target.model.max_positions, pins)

    def all(self) -> dict[str, specs.Spec]:
        return {name: getattr(self, name)() for name in CACHED}

    def download(self) -> specs.DownloadSpec:
        """What is fetched is pinned by its hashes, so no code can change it."""
        return specs.DownloadSpec(model=self._model.repository)

    def adapters(self) -> specs.AdaptersSpec:
        return specs.AdaptersSpec(merged=self._merged, runtime=self._runtime)

    def tokenize(self) -> specs.TokenizeSpec:
        config = self._config
        target = self._target
        demand = specs.CalibrationDemand(
            tokens=math.prod(target.calibration_shape), takes_fewer=config.quantize.calib.size == "auto"
        )
        return specs.TokenizeSpec(
            **self._key("tokenize", _TOKENIZING),
            tokenizer=replace(self._tokenizer, end_tokens=()),
            calibration=self._pins.corpus(target.calibration) if target.recipe.calibrated else None,
            demand=demand if target.recipe.calibrated else None,
            evaluation=self._pins.corpus(config.evaluate.corpus()) if self._reference else None,
            adapter_tokenizer=self._adapter_tokenizer,
        )

    def calibrate(self) -> specs.CalibrateSpec:
        recipe = self._target.recipe.without_head()
        requirements = self._engine.requirements(self._target)
        libraries = [*_MODELLING, "peft"] if self._merged else [*_MODELLING]
        if recipe.rounds or recipe.importance:
            device = machine.torch_device(self._config.quantize.device, "quantize.device")
            dtype = self._target.model.dtype if device == "cuda" else "float32"
            libraries += ["nvidia-modelopt"] if requirements.unified and recipe.rounds else []
        else:
            device = "cpu"
            dtype = "float32" if self._merged else "auto"
        # Rounding to nearest gives the same integers everywhere; calibration depends on the kernels.
        kernels = device if recipe.calibrated else None
        calls = () if requirements.unified else ("calibrate",)
        return specs.CalibrateSpec(
            **self._key("calibrate", libraries, kernels=kernels, reads_model=True, calls=calls),
            recipe=recipe,
            requirements=requirements,
            original=self._original(requirements.dtype or dtype, device),
        )

    def quantize(self) -> specs.QuantizeSpec:
        recipe = self._target.recipe
        kernels = "cpu" if recipe.method.compensate and not recipe.method.search else None  # for the head
        key = self._key("quantize", ("torch", *_TOKENIZING), kernels=kernels)
        sources = (self._model.repository, self._merged, self._runtime)
        budget = resolve_budget(self._target, *sources, self._pins) if recipe.method.search else None
        return specs.QuantizeSpec(**key, recipe=recipe, tokenizer=self._tokenizer, budget=budget)

    def record(self) -> specs.RecordSpec:
        if not self._reference:
            return specs.RecordSpec(original=None)
        key = self._key("record", self._modelling, kernels=self._reference.device, reads_model=True)
        return specs.RecordSpec(**key, original=self._reference)

    def reference(self) -> specs.ReferenceSpec:
        if not self._reference:
            return specs.ReferenceSpec(work=None)
        work = specs.ReferenceWork(
            original=self._reference,
            tokenizer=self._tokenizer,
            adapter_tokenizer=self._adapter_tokenizer,
            golden=self._config.golden.arrays(),
            prompts_sha256=self._prompts_sha256,
        )
        libraries = (*self._modelling, *_TOKENIZING)
        key = self._key("reference", libraries, kernels=self._reference.device, reads_model=True)
        return specs.ReferenceSpec(**key, work=work)

    def build(self) -> specs.BuildSpec:
        key = self._key("build", _TOKENIZING if self._adapter_tokenizer else ["tokenizers"], calls=("build", "open"))
        if self._engine.portable(self._options):
            key["hardware"] = {}
        return specs.BuildSpec(
            **key,
            engine=self._options.for_build().plain(),
            limits=self._target.limits,
            adapter_tokenizer=self._tokenizer if self._adapter_tokenizer else None,
        )

    def golden(self) -> specs.GoldenSpec:
        conversation = self._config.golden.conversation
        digest = None
        if conversation.source:
            if (count := len(read_turns(conversation.source))) < conversation.turns:
                raise InputError(
                    f"{conversation.source} has only {count} turns.", f"Set golden.conversation.turns={count}."
                )
            digest = self._pins.data(conversation.source)
        return specs.GoldenSpec(
            **self._key("golden", ("tokenizers", "numpy"), calls=("open",)),
            run_time=self._run_time,
            name=self._name,
            golden=self._config.golden.arrays(),
            prompts_sha256=self._prompts_sha256,
            conversation=conversation if conversation.source else None,
            conversation_sha256=digest,
        )

    def evaluate(self) -> specs.EvaluateSpec:
        repository = self._model.repository
        far_length = self._config.evaluate.far_length
        key = self._key(
            "evaluate",
            (*self._modelling, *_TOKENIZING),
            kernels=self._reference.device if self._reference else None,
            reads_model=True,
            calls=("open", "requantized", "embedded_text"),
        )
        return specs.EvaluateSpec(
            **key,
            run_time=self._run_time,
            model=repository.commit or repository.files,
            original=self._reference,
            tokenizer=self._tokenizer,
            adapter_tokenizer=self._adapter_tokenizer,
            far_length=None if far_length == "auto" else far_length,
        )

    def task_reference(self) -> specs.TaskReferenceSpec:
        if not self._suite:
            return specs.TaskReferenceSpec(work=None)
        work = specs.TaskWork(
            suite=self._suite,
            original=self._reference,
            tokenizer=self._tokenizer,
            adapter_tokenizer=self._adapter_tokenizer,
        )
        libraries = (*self._modelling, *_TOKENIZING, *task_libraries(self._suite))
        kernels = self._reference.device if self._reference else None
        return specs.TaskReferenceSpec(
            **self._key("task_reference", libraries, kernels=kernels, reads_model=True), work=work
        )

    def tasks(self) -> specs.TasksSpec:
        if not self._suite:
            return specs.TasksSpec(any_tasks=False)
        key = self._key("tasks", ("tokenizers", "numpy", *task_libraries(self._suite)), calls=("open",))
        return specs.TasksSpec(**key, run_time=self._run_time, any_tasks=True)

    def benchmark(self) -> specs.BenchmarkSpec:
        wanted = self._config.benchmark.baseline and bool(self._reference)
        settings = replace(self._config.benchmark, baseline=wanted and Needs(self._target).baseline_fits)
        if self._config.gate.min_speedup and not settings.baseline:
            raise UnsupportedError(
                "gate.min_speedup needs a baseline, and transformers does not fit in memory beside the engine.",
                "Raise resources.max_memory_gb, or set gate.min_speedup=null.",
            )
        on_gpu = self._engine.device(self._options) == "cuda" and machine.torch_has_cuda()
        baseline = self._original("bfloat16", "cuda") if on_gpu else self._original("float32", "cpu")
        key = self._key("benchmark", _MODELLING if settings.baseline else (), reads_model=True, calls=("open",))
        key["hardware"] |= {"cpu": machine.cpu(), "cores": str(machine.cores())}
        key["hardware"] |= {name: os.environ[name] for name in _SPEED_VARIABLES if name in os.environ}
        return specs.BenchmarkSpec(
            **key,
            run_time=self._run_time,
            benchmark=settings,
            baseline=baseline if settings.baseline else None,
            machine=f"{self._engine.hardware(self._options).name}, {machine.cores()} cores",
            baseline_too_large=wanted and not settings.baseline,
        )

    def report(self) -> specs.ReportSpec:
        build = (self._target.recipe, self._options.plain(), self._engine.platform(self._options))
        merged = [adapter.source for adapter in self._merged]
        runtime = [adapter.source for adapter in self._runtime]
        folder = approved_folder(self._name, *build, merged, runtime, self._workspace.target)
        approved = {name: self._pins.file(path) for name, path in folder_files(locate(folder)).items()}
        # Only to replay approved goldens does this stage run the engine.
        key = self._key("report", (), calls=("open",) if approved else ())
        key["code"] |= data_digests("reporting/templates")
        warnings = [] if approved else list(stray_goldens(folder, *build))
        return specs.ReportSpec(
            **key,
            run_time=self._run_time,
            name=self._name,
            target=self._workspace.target,
            thresholds=resolve_thresholds(self._target),
            approved_folder=folder,
            approved_files=approved,
            warnings=(*warnings, *self._warnings),
        )

    def _original(self, dtype: str, device: str) -> specs.Original:
        return specs.Original(dtype=dtype, device=device, trust_remote_code=self._config.model.trust_remote_code)

    def _key(
        self,
        stage: str,
        libraries: Collection[str],
        *,
        kernels: str | None = None,
        reads_model: bool = False,
        calls: Collection[str] = (),
    ) -> dict[str, Any]:
        """`kernels` is the device on which torch computes. `calls` are the engine's methods that the stage calls."""
        family = family_modules(self._model.config) if reads_model else []
        name = self._engine.name if calls else None
        hardware = machine.hardware(kernels).plain() if kernels else {}
        code = self._code.digests(f"pipeline.stages.{stage}", *family, engine=name, calls=calls)
        if tokenizer_import.__name__ in code:
            code |= self._code.digests(f"{tokenizer_import.FAMILIES}.{self._model.config['model_type']}")
        key = {
            "code": code,
            "libraries": machine.versions(*libraries),
            "hardware": {f"torch_{fact}": value for fact, value in hardware.items()},
        }
        if "open" in calls:
            key["libraries"] |= self._engine.toolchain(self._options)
            key["hardware"] |= self._engine.hardware(self._options).plain()
        return key
