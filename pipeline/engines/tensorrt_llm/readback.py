"""Compares what a quantizer wrote with the recipe. ModelOpt passes over a module that it does not know, in silence."""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from pipeline.errors import ArtifactError
from pipeline.files import read_json
from pipeline.formats import Quantization

# TensorRT-LLM's `quant_algo` for each format.
ALGORITHMS = {
    "none": None,
    "int8": "W8A16",
    "int4": "W4A16",
    "int4_awq": "W4A16_AWQ",
    "int4_gptq": "W4A16_AWQ",  # the same layout: smoothed inputs, and groups with no zero point
    "int8_sq": "W8A8_SQ_PER_CHANNEL",
    "fp8": "FP8",
    "w4a8_awq": "W4A8_AWQ",
    "nvfp4": "NVFP4",
}
_LAYER_WEIGHT = re.compile(r"(.+\.\d+\..+)\.weight")
_REMEDY = "ModelOpt cannot do that for this model. Choose another quantize or quantize.kv_cache."


def check_engine_checkpoint(folder: Path, recipe: Quantization) -> None:
    """For TensorRT-LLM's own layout."""
    _check_declaration(read_json(folder / "config.json").get("quantization") or {}, recipe)
    for path in sorted(folder.glob("rank*.safetensors")):
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        if recipe.kv_cache != "none" and not any(name.endswith("kv_cache_scaling_factor") for name in shapes):
            raise ArtifactError(f"The quantizer wrote no scale for the KV cache into {path.name}.", _REMEDY)
        # The other formats may be rounded only when the builder loads them.
        if recipe.preset.calibrated and (unscaled := _unscaled(shapes)):
            raise ArtifactError(
                f"The quantizer left {len(unscaled)} layer(s) out of quantize={recipe.format}, such as {unscaled[0]}.",
                _REMEDY,
            )


def check_pytorch_checkpoint(folder: Path, recipe: Quantization) -> None:
    """For ModelOpt's unified layout."""
    path = folder / "hf_quant_config.json"
    _check_declaration(read_json(path)["quantization"] if path.exists() else {}, recipe)


def _check_declaration(found: dict[str, Any], recipe: Quantization) -> None:
    wanted: dict[str, object] = {
        "quant_algo": ALGORITHMS[recipe.format],
        "kv_cache_quant_algo": "FP8" if recipe.kv_cache == "fp8" else None,
    }
    if recipe.method.smoothing in ("awq", "pivots"):
        wanted["group_size"] = recipe.group_size
    for key, value in wanted.items():
        if found.get(key) != value:
            raise ArtifactError(f"The checkpoint has {key}={found.get(key)}, not {value} as the recipe asks.", _REMEDY)


def _unscaled(shapes: dict[str, list[int]]) -> list[str]:
    """The matrices of the decoder's layers that have no scale beside them."""
    matches = (_LAYER_WEIGHT.fullmatch(name) for name, shape in sorted(shapes.items()) if len(shape) == 2)
    return [match[0] for match in matches if match and f"{match[1]}.weights_scaling_factor" not in shapes]
