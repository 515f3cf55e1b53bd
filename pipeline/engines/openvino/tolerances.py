"""How far a sound OpenVINO engine may be from its checkpoint. See `benchmarks/tolerances.py`."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target


def default_engine_kl(target: Target[Any]) -> float:
    options = target.options
    if options.strict:
        return STRICT_KL
    # The input of GPT-2's head has a few huge channels. Rounding it measures 0.036.
    if options.activation_group_size and target.model.head_outliers and target.recipe.head != "none":
        return 0.12
    # On SmolLM2-135M and GPT-2, bfloat16 measures up to 0.0029, and 0.0037 with 8-bit activations.
    if options.compute == "bf16":
        return 0.015
    # 8-bit activations measure up to 0.0028 there, and an 8-bit cache 1.5e-5.
    if options.activation_group_size or options.kv_cache_precision == "u8":
        return 0.01
    # The 16-bit cache measures up to 1.3e-5 on those two and on SmolLM2-360M, in every format.
    return 0.001
