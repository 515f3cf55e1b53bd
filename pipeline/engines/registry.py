"""Finds an engine's modules by name, so that nothing imports an engine that is not in use."""

import importlib
from typing import Any

from pipeline.engines.base import Engine
from pipeline.engines.options import EngineOptions
from pipeline.errors import ConfigError

ENGINES = ("openvino", "tensorrt_llm", "aoti", "llama_cpp")


def module_name(name: str, part: str) -> str:
    """`part` is `options`, `build`, `runner` or, for an engine with its own layout, `checkpoint`."""
    if name not in ENGINES:
        raise ConfigError(f"The engine {name!r} is unknown.", f"Choose one of {', '.join(ENGINES)}.")
    return f"pipeline.engines.{name}.{part}"


def engine_module(name: str, part: str) -> Any:
    return importlib.import_module(module_name(name, part))


def engine(name: str) -> Engine[Any]:
    return engine_module(name, "engine").ENGINE


def parse_options(settings: dict[str, Any]) -> EngineOptions:
    return engine(settings.get("name", "")).options.parse(settings, "engine.")
