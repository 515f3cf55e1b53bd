"""Finds an engine by name, so that nothing imports an engine that is not in use."""

import importlib
from dataclasses import fields
from typing import Any

from pipeline.engines.base import Engine
from pipeline.engines.options import EngineOptions
from pipeline.errors import ConfigError

ENGINES = ("openvino", "tensorrt_llm", "aoti", "llama_cpp")
CHOICES = (*ENGINES, "none")  # the values of `engine`


def engine(name: str) -> Engine[Any]:
    if name not in CHOICES:
        raise ConfigError(f"The engine {name!r} is unknown.", f"Choose one of {', '.join(CHOICES)}.")
    return importlib.import_module(f"pipeline.engines.{name}.engine").ENGINE


def foreign_options(settings: dict[str, Any]) -> list[str]:
    """The keys under `engine` that the chosen engine lacks, and another has."""
    if settings.get("name") not in CHOICES:
        return []
    unknown = [key for key in settings if key not in _option_names(settings["name"])]
    return [key for key in unknown if any(key in _option_names(name) for name in CHOICES)]


def _option_names(name: str) -> set[str]:
    return {field.name for field in fields(engine(name).options)}


def parse_options(settings: dict[str, Any]) -> EngineOptions:
    return engine(settings.get("name", "")).options.parse(settings, "engine.")
