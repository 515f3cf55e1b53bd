"""From the settings to what will be built, and the spec of each stage."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.engines.base import Target
from pipeline.engines.options import EngineOptions
from pipeline.engines.registry import engine, parse_options
from pipeline.errors import ConfigError, UnsupportedError
from pipeline.graph import CACHED, inlined
from pipeline.models.adapter_config import known_settings
from pipeline.planning.intake import Intake
from pipeline.planning.keys import Keys
from pipeline.planning.pins import Pins
from pipeline.planning.presets import model_preset, with_defaults
from pipeline.planning.target import resolve_target
from pipeline.settings import Config
from pipeline.sources.addresses import hub_model
from pipeline.sources.locations import locate
from pipeline.specs import Spec
from pipeline.workspace import UNNAMED, Workspace


@dataclass(frozen=True)
class Plan:
    name: str
    target: Target[Any]
    specs: dict[str, Spec]  # by stage
    warnings: tuple[str, ...]

    def specs_for(self, declared: Collection[str]) -> dict[str, Spec]:
        """For a dvc.yaml that has only these stages. The others are run by the stages that need them."""
        if self.target.config.tasks.sources and "tasks" not in declared:
            raise ConfigError("tasks.sources is set, but dvc.yaml has no `tasks` stage.", "Run `enginesmith upgrade`.")
        specs = {}
        for name in (name for name in CACHED if name in declared):
            needed = inlined(CACHED[name], declared)
            runs = {other: self.specs[other].only_for(paths).plain() for other, paths in needed.items()}
            specs[name] = replace(self.specs[name], runs=runs)
        return specs


def make_plan(
    params: dict[str, Any],
    conf: Path,
    pins: Pins,
    *,
    warnings: Sequence[str] = (),
    check_machine: bool = True,
    workspace: Workspace = UNNAMED,
) -> Plan:
    """Raises an EnginesmithError for anything that cannot be built. Reads no weights, except to hash local ones.

    `warnings` are for the verdict, beside those that are found here.
    """
    config, options = parse_settings(params)
    _check_settings(config)
    if check_machine and (missing := engine(options.name).missing(options)):
        raise UnsupportedError(f"engine={options.name} cannot run here: {missing[0].problem}", missing[0].remedy)
    model = pins.repository(config.model.source, config.model.revision, "model")
    adapters = [pins.repository(source, None, "adapter_model") for source in config.lora.sources]
    intake = Intake(config, model, adapters, pins)
    model_config = intake.model_config()
    runtime = tuple(known_settings(adapter.config) for adapter in adapters if config.lora.mode == "runtime")
    target = resolve_target(config, options, model_config, runtime)
    if outside := [token for token in config.model.end_tokens if token >= target.model.vocab]:
        raise ConfigError(f"model.end_tokens has {outside[0]}, outside the vocabulary of {target.model.vocab}.")
    name = _name(config, conf)
    warnings = (*intake.warnings(), *engine(options.name).warnings(options), *warnings)
    return Plan(name, target, Keys(name, target, model, adapters, pins, warnings, workspace).all(), warnings)


def parse_settings(params: dict[str, Any]) -> tuple[Config, EngineOptions]:
    """Raises a ConfigError for an unknown key, or a value of the wrong type."""
    config = Config.parse(with_defaults(params))
    options = parse_options(config.engine)
    return config, options


def _check_settings(config: Config) -> None:
    model = config.model
    address = hub_model(model.source)
    if model.trust_remote_code and address and (address.revision or model.revision) == "main":
        raise ConfigError(
            "model.trust_remote_code is on, but model.revision is `main`, whose code can change at any time.",
            "Read the code at one commit, and set model.revision to that commit, in quotes.",
        )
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
    if preset := model_preset(conf, source):
        return preset
    if address := hub_model(source):
        return "-".join(filter(None, [address.repo.rpartition("/")[2], *address.path.split("/")]))
    return locate(source).resolve().name
