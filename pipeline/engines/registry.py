"""Finds an engine by name, so that nothing imports an engine that is not in use."""

import importlib
from typing import Any

from pipeline.engines.base import Engine
from pipeline.engines.options import EngineOptions
from pipeline.errors import ConfigError

ENGINES = ("openvino", "tensorrt_llm", "aoti", "llama_cpp")


def engine(name: str) -> Engine[Any]:
    if name not in ENGINES:
        raise ConfigError(f"The engine {name!r} is unknown.", f"Choose one of {', '.join(ENGINES)}.")
    return importlib.import_module(f"pipeline.engines.{name}.engine").ENGINE


def parse_options(settings: dict[str, Any]) -> EngineOptions:
    return engine(settings.get("name", "")).options.parse(settings, "engine.")
