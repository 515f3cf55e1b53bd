"""Which engines and formats would build a model, and what that would take, from its config.json alone."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.engines.registry import ENGINES, engine, parse_options
from pipeline.errors import EnginesmithError
from pipeline.formats import Format
from pipeline.planning.composition import compose_params, load_yaml
from pipeline.planning.needs import engine_bytes
from pipeline.planning.pins import Pins
from pipeline.planning.presets import preset_files, with_defaults
from pipeline.planning.resources import Estimate
from pipeline.planning.target import resolve_target
from pipeline.settings import Config
from pipeline.sources.addresses import hub_model
from pipeline.sources.configs import local_config
from pipeline.sources.locations import locate


@dataclass(frozen=True)
class Prospect:
    engine: str
    format: Format
    engine_mb: float = 0
    needs: Estimate | None = None
    refusal: str | None = None  # in place of those two, with its remedy


def read_config(conf: Path, model: str) -> dict[str, Any]:
    """`model` is a preset, a hub id, a folder, or a config.json."""
    preset = preset_files(conf, "model").get(model)
    settings = load_yaml(preset) if preset else {"source": model}
    source = settings["source"]
    if not hub_model(source):
        return local_config(locate(source.removesuffix("config.json") or "."))
    with tempfile.TemporaryDirectory() as memo:
        return Pins({}, Path(memo)).repository(source, settings.get("revision"), "model").config


def prospects(conf: Path, model_config: dict[str, Any], overrides: Sequence[str] = ()) -> Iterator[Prospect]:
    """With the project's other settings. An override of one engine's own key is given to that engine alone."""
    for name in ENGINES:
        known = compose_params(conf, [f"engine={name}"])[0]["engine"]
        fitting = [one for one in overrides if not one.startswith("engine.") or _engine_key(one) in known]
        params = with_defaults(compose_params(conf, [f"engine={name}", *fitting])[0])
        options = parse_options(params["engine"])
        for chosen in engine(name).capabilities_with(options).formats:
            config = Config.parse(params | {"quantize": params["quantize"] | {"format": chosen}})
            try:
                target = resolve_target(config, options, model_config, ())
                yield Prospect(name, chosen, engine_bytes(target) / 1e6, Estimate.of(target))
            except EnginesmithError as error:
                yield Prospect(name, chosen, refusal=f"{error.problem} {error.remedy}".strip())


def _engine_key(override: str) -> str:
    return override.partition("=")[0].split(".")[1]
