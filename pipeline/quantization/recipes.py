"""Our formats in ModelOpt's terms."""

import copy
from collections.abc import Sequence
from typing import Any

import modelopt.torch.quantization as mtq

from pipeline.formats import FLOAT, Quantization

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
