"""Brings the manifest of an earlier release up to today's format, in memory. The file is never rewritten."""

from typing import Any

from pipeline.models.family import describe
from pipeline.models.opaque import describe_opaque

# An engine of any other type was traced, and stays opaque even if its family has been described since.
_DESCRIBED_IN_VERSION_1 = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gpt2", "glm", "chatglm")


def migrate_manifest(data: dict[str, Any]) -> dict[str, Any]:
    return _from_version_1(data) if data["format_version"] == 1 else data


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held only the checkpoint's config.json, from which its runners described the model."""
    config = data["model_config"]
    model_type = config["model_type"]
    model = describe(config) if model_type in _DESCRIBED_IN_VERSION_1 else describe_opaque(config, model_type)
    return data | {"format_version": 2, "model": model.plain()}
