"""Our formats in ModelOpt's terms."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import modelopt.torch.quantization as mtq

from pipeline.errors import ConfigError
from pipeline.formats import FLOAT, Quantization
from pipeline.models.decoder import Model

# By the weights' type, the inputs' type and the smoothing.
_MODELOPT_CONFIGS = {
    ("int8", "float", "none"): "INT8_WEIGHT_ONLY_CFG",
    ("int8", "int8", "smoothquant"): "INT8_SMOOTHQUANT_CFG",
    ("int4", "float", "none"): "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
    ("int4", "float", "awq"): "INT4_AWQ_CFG",
    ("int4", "fp8", "awq"): "W4A8_AWQ_BETA_CFG",
    ("fp8", "fp8", "none"): "FP8_DEFAULT_CFG",
    ("nvfp4", "nvfp4", "none"): "NVFP4_DEFAULT_CFG",
}


def modelopt_config(recipe: Quantization, disabled: Sequence[str]) -> dict[str, Any]:
    """`disabled` names the modules that are to stay as they are."""
    scheme = recipe.scheme
    if scheme == FLOAT:
        config: dict[str, Any] = {"quant_cfg": [{"quantizer_name": "*", "enable": False}], "algorithm": "max"}
    else:
        config = copy.deepcopy(getattr(mtq, _MODELOPT_CONFIGS[scheme.weights, scheme.inputs, recipe.method.smoothing]))
    for entry in config["quant_cfg"]:
        if entry["quantizer_name"] == "*weight_quantizer" and scheme.takes_group_size:
            integers = entry["cfg"][0] if isinstance(entry["cfg"], list) else entry["cfg"]
            integers["block_sizes"][-1] = scheme.group
    if recipe.kv_cache == "fp8":
        config["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
    config["quant_cfg"] += [{"quantizer_name": f"{name}.*", "enable": False} for name in disabled]
    return config


def excluded_modules(patterns: Sequence[str], linears: Sequence[str], model: Model) -> list[str]:
    """The layers that `quantize.exclude` spares, with their siblings.

    Engines run q, k and v as one product, and so all experts of a layer.
    """
    spared: set[str] = set()
    for pattern in patterns:
        matches = {name for name in linears if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")}
        if not matches:
            raise ConfigError(
                f"quantize.exclude: {pattern!r} matches no linear layer.",
                f"Names look like {linears[0]}, and * is a wildcard. For the output head, set quantize.head=none.",
            )
        spared |= matches
    for block in model.blocks:
        groups = [siblings.quantized for siblings in block.siblings]
        if block.experts:
            groups.append([expert.down.module for expert in block.experts.routed])
        for group in groups:
            if spared.intersection(group):
                spared.update(group)
    return sorted(spared)
