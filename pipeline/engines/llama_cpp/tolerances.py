"""How far a sound llama.cpp engine may be from the weights in its file."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target

TENSOR_ERRORS = dict.fromkeys(
    ["Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K", "Q2_K"], (1.0, 1.0)
)


def default_engine_kl(target: Target[Any]) -> float:
    # The integer kernels round activations to 8 bits, at strict precision too. That costs most in GPT-2's head,
    # whose input has a few huge channels.
    rounded_head = target.recipe.head != "none" or target.options.gguf_type
    if target.model.head_outliers and rounded_head:
        return 0.12
    if target.recipe.format != "none" or rounded_head:
        return 0.015
    return {"F32": STRICT_KL, "F16": 3e-4, "BF16": 0.003}[target.options.float_type]
