"""From the settings to a spec for each stage. A spec holds all that can change the stage's output, and no more."""

import importlib.util
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline import machine, specs
from pipeline.engines.base import Target
from pipeline.engines.registry import engine, module_name, parse_options
from pipeline.errors import ConfigError, InputError, UnsupportedError
from pipeline.files import folder_files
from pipeline.models.adapter_config import check_adapter_config
from pipeline.models.family import family_modules
from pipeline.planning.approvals import approved_folder, stray_goldens
from pipeline.planning.code import code_digests, data_digests
from pipeline.planning.pins import Pinned, Pins
from pipeline.planning.target import resolve_target
from pipeline.planning.thresholds import resolve_thresholds
from pipeline.settings import Config
from pipeline.sources.locations import is_hub_id, lengths_file, locate
from pipeline.text.prompts import read_prompts, read_turns
from pipeline.text.templates import prompt_template

_MODELLING = ("torch", "transformers", "tokenizers")
_READ_THE_MODEL = ("quantize", "reference", "evaluate", "benchmark")
# These choose the threads or the kernels of an engine or of torch.
_SPEED_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
)


@dataclass(frozen=True)
class Plan:
    name: str
    target: Target[Any]
    specs: dict[str, specs.Spec]  # by stage

    @property
    def evaluates_on_calibration_text(self) -> bool:
        quantize, reference = self.specs["quantize"], self.specs["reference"]
        assert isinstance(quantize, specs.QuantizeSpec) and isinstance(reference, specs.ReferenceSpec)
        if not (quantize.calib and reference.work):
            return False
        texts = quantize.calib, reference.work.text
        return len({(text.sha256, text.commit, text.files[:1], text.settings.column) for text in texts}) == 1


def make_plan(params: dict[str, Any], conf: Path, pins: Pins, *, check_machine: bool = True) -> Plan:
    """Raises an EnginesmithError for anything that cannot be built. Reads no weights, except to hash local ones."""
    config = Config.parse(params)
    options = parse_options(config.engine)
    _check_settings(config)
    if check_machine and (lacks := engine(options.name).missing(options)):
        raise UnsupportedError(f"engine={options.name} cannot run here: {lacks[0].problem}", lacks[0].remedy)
    model = pins.repository(config.model.source, config.model.revision, "model")
    adapters = [pins.repository(source, None, "adapter_model") for source in config.lora.sources]
    for adapter in adapters:
        check_adapter_config(adapter.config, config.lora.mode, adapter.repository.source)
    if config.lora.tokenizer == "adapter" and "tokenizer_config.json" not in adapters[0].repository.files:
        raise InputError(f"{config.lora.sources[0]} has no tokenizer.", "Set lora.tokenizer=model.")
    runtime = tuple(adapter.config for adapter in adapters if config.lora.mode == "runtime")
    target = resolve_target(config, options, model.config, runtime)
    if outside := [token for token in config.model.end_tokens if token >= target.model.vocab]:
        raise ConfigError(f"model.end_tokens has {outside[0]}, outside the vocabulary of {target.model.vocab}.")
    name = _name(config, conf)
    return Plan(name, target, _Specs(name, target, model, adapters, pins).all())


def _check_settings(config: Config) -> None:
    model = config.model
    unpinned = (model.source.partition("@")[2] or model.revision) == "main"
    if model.trust_remote_code and unpinned and is_hub_id(model.source):
        raise ConfigError(
            "model.trust_remote_code is on, but model.revision is `main`, whose code can change at any time.",
            "Read the code at one commit, and set model.revision to that commit, in quotes.",
        )
    if model.prompt_template:
        prompt_template(model.prompt_template)
    if model.name != "auto" and not re.fullmatch(r"\w[\w .+-]*", model.name):
        raise ConfigError(f"model.name={model.name!r} cannot name a folder.", "Use letters, digits, dots and dashes.")
    if config.lora.tokenizer == "adapter" and not config.lora.sources:
        raise ConfigError("lora.tokenizer=adapter, but lora.sources is empty.", "Set lora.tokenizer=model.")
    if config.gate.min_speedup and not (config.benchmark.baseline and config.reference.enabled):
        raise ConfigError("gate.min_speedup needs a baseline.", "Set benchmark.baseline and reference.enabled to true.")
    if (talk := config.golden.conversation).cache < talk.sinks + 2:
        raise ConfigError("golden.conversation.cache leaves no room beside its sinks.", "Make it larger.")


def _name(config: Config, conf: Path) -> str:
    source = config.model.source
    if config.model.name != "auto":
        return config.model.name
    declares = re.compile(rf"""^source: *["']?{re.escape(source)}["']?\s*(#.*)?$""", re.M)
    for preset in sorted((conf / "model").glob("*.yaml")):
        if declares.search(preset.read_text("utf-8-sig", "replace")):
            return preset.stem
    return locate(source.partition("@")[0] if is_hub_id(source) else source).resolve().name


class _Specs:
    def __init__(self, name: str, target: Target[Any], model: Pinned, adapters: list[Pinned], pins: Pins) -> None:
        self.name, self.target, self.model, self.pins = name, target, model, pins
        self.config, self.options, self.engine = target.config, target.options, engine(target.options.name)
        self.adapters = tuple(adapter.repository for adapter in adapters)
        self.merges = bool(adapters) and self.config.lora.mode == "merged"
        self.requirements = self.engine.requirements(target)
        self.adapter_tokenizer = self.config.lora.tokenizer == "adapter"
        self.tokenizer = specs.TokenizerSettings(
            prompt_template=self.config.model.prompt_template,
            end_tokens=self.config.model.end_tokens,
            trust_remote_code=self.config.model.trust_remote_code,
        )
        self.reference_device = machine.torch_device(self.config.reference.device, "reference.device")
        prompts = locate(self.config.golden.prompts)
        read_prompts(prompts)
        self.prompts_sha256 = "+".join(pins.file(path) for path in (prompts, lengths_file(prompts)) if path)

    def all(self) -> dict[str, specs.Spec]:
        return {
            "download": specs.DownloadSpec(**self._key("download"), model=self.model.repository),
            "adapters": specs.AdaptersSpec(
                **self._key("adapters"),
                merged=self.adapters if self.merges else (),
                runtime=() if self.merges else self.adapters,
            ),
            "quantize": self._quantize(),
            "reference": self._reference(),
            "build": self._build(),
            "golden": self._golden(),
            "evaluate": self._evaluate(),
            "benchmark": self._benchmark(),
            "report": self._report(),
        }

    def _key(
        self, stage: str, *libraries: str, device: str | None = None, parts: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """`device` is where torch computes. `parts` are the engine's modules that the stage loads by name."""
        modules = (module_name(self.options.name, part) for part in parts)
        family = family_modules(self.model.config) if stage in _READ_THE_MODEL else []
        hardware = machine.hardware(device) if device else {}
        key = {
            "code": code_digests(f"pipeline.stages.{stage}", *modules, *family),
            "libraries": machine.versions(*libraries),
            "hardware": {f"torch_{name}": value for name, value in hardware.items()},
        }
        if "runner" in parts:
            key["libraries"] |= self.engine.toolchain(self.options)
            key["hardware"] |= self.engine.hardware(self.options)
        return key

    def _quantize(self) -> specs.QuantizeSpec:
        recipe, own = self.target.recipe, self.requirements.layout != "huggingface"
        device = machine.torch_device(self.config.quantize.device, "quantize.device") if recipe.rounds else "cpu"
        libraries = [*_MODELLING, *["nvidia-modelopt"] * (recipe.rounds and not own), *["peft"] * self.merges]
        # Rounding to nearest gives the same integers everywhere; calibration depends on the kernels.
        key = self._key(
            "quantize", *libraries, device=device if recipe.calibrated else None, parts=("checkpoint",) * own
        )
        return specs.QuantizeSpec(
            **key,
            recipe=recipe,
            requirements=self.requirements,
            calib=self.pins.corpus(self.config.quantize.calib) if recipe.calibrated else None,
            device=device,
            tokenizer=self.tokenizer,
        )

    def _reference(self) -> specs.ReferenceSpec:
        if not self.config.reference.enabled:
            return specs.ReferenceSpec(code={}, libraries={}, hardware={}, work=None)
        work = specs.ReferenceWork(
            dtype=self.config.reference.dtype,
            device=self.reference_device,
            tokenizer=self.tokenizer,
            adapter_tokenizer=self.adapter_tokenizer,
            golden=self.config.golden.arrays(),
            prompts_sha256=self.prompts_sha256,
            text=self.pins.corpus(self.config.evaluate.corpus()),
        )
        libraries = [*_MODELLING, *["peft"] * bool(self.adapters)]
        return specs.ReferenceSpec(**self._key("reference", *libraries, device=self.reference_device), work=work)

    def _build(self) -> specs.BuildSpec:
        key = self._key(
            "build", "tokenizers", *["transformers"] * self.adapter_tokenizer, parts=("engine", "build", "runner")
        )
        return specs.BuildSpec(
            **key | ({"hardware": {}} if self.engine.portable(self.options) else {}),
            engine=self.options.plain(),
            limits=self.target.limits,
            adapter_tokenizer=self.tokenizer if self.adapter_tokenizer else None,
        )

    def _golden(self) -> specs.GoldenSpec:
        talk, digest = self.config.golden.conversation, None
        if talk.source:
            path = locate(talk.source)
            if (count := len(read_turns(path))) < talk.turns:
                raise InputError(f"{path} has only {count} turns.", f"Set golden.conversation.turns={count}.")
            digest = self.pins.file(path)
        return specs.GoldenSpec(
            **self._key("golden", "tokenizers", "numpy", parts=("engine", "runner")),
            name=self.name,
            golden=self.config.golden.arrays(),
            prompts_sha256=self.prompts_sha256,
            conversation=talk if talk.source else None,
            conversation_sha256=digest,
        )

    def _evaluate(self) -> specs.EvaluateSpec:
        device, repository = self.reference_device, self.model.repository
        reads_back = importlib.util.find_spec(module_name(self.options.name, "read_back")) is not None
        parts = ("engine", "runner", "read_back") if reads_back else ("engine", "runner")
        libraries = (*_MODELLING, "peft") if self.adapters else _MODELLING
        far_length = self.config.evaluate.far_length
        return specs.EvaluateSpec(
            **self._key("evaluate", *libraries, device=device, parts=parts),
            tokenizer=self.tokenizer,
            adapter_tokenizer=self.adapter_tokenizer,
            simulate=self.requirements.layout == "huggingface",
            reads_back=reads_back,
            requantized=bool(self.engine.quantizes_itself(self.options)),
            far_length=None if far_length == "auto" else far_length,
            dtype=self.config.reference.dtype,
            device=device,
            model=repository.commit or repository.files,
        )

    def _benchmark(self) -> specs.BenchmarkSpec:
        baseline = self.config.benchmark.baseline and self.config.reference.enabled
        device = self.engine.device(self.options) if machine.torch_has_cuda() else "cpu"
        key = self._key("benchmark", *("torch", "transformers") * baseline, parts=("engine", "runner"))
        key["hardware"] |= {"cpu": machine.cpu(), "cores": str(machine.cores())}
        key["hardware"] |= {name: os.environ[name] for name in _SPEED_VARIABLES if name in os.environ}
        return specs.BenchmarkSpec(
            **key,
            benchmark=replace(self.config.benchmark, baseline=baseline),
            device=device,
            trust_remote_code=self.config.model.trust_remote_code,
        )

    def _report(self) -> specs.ReportSpec:
        sources = [adapter.source for adapter in self.adapters]
        merged, runtime = (sources, []) if self.merges else ([], sources)
        platform = self.engine.hardware(self.options) | self.engine.toolchain(self.options)
        build = (self.target.recipe, self.options.plain(), platform)
        folder = approved_folder(self.name, *build, merged, runtime)
        approved = {name: self.pins.file(path) for name, path in folder_files(locate(folder)).items()}
        # Only to replay approved goldens does this stage run the engine.
        key = self._key("report", parts=("engine", "runner") * bool(approved))
        key["code"] |= data_digests("reporting/templates")
        return specs.ReportSpec(
            **key,
            name=self.name,
            thresholds=resolve_thresholds(self.target),
            approved_folder=folder,
            approved_files=approved,
            warnings=() if approved else tuple(stray_goldens(folder, *build)),
        )
