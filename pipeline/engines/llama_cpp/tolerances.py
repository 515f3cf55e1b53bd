"""How far a sound llama.cpp engine may be from the weights in its file."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target

# The error that each tensor type allows a weight: the largest, and the root mean square, as shares of its block's peak.
# Each is 1.3 times the worst matrix of SmolLM2-135M, SmolLM2-360M and GPT-2.
TENSOR_ERRORS = {
    "Q8_0": (0.0065, 0.003),
    "Q6_K": (0.026, 0.010),
    "Q5_K": (0.081, 0.021),
    "Q5_1": (0.043, 0.023),
    "Q5_0": (0.082, 0.024),
    "Q4_K": (0.14, 0.042),
    "Q4_1": (0.087, 0.047),
    "Q4_0": (0.16, 0.051),
    "IQ4_NL": (0.17, 0.049),
    "IQ4_XS": (0.17, 0.048),
    "Q3_K": (0.32, 0.094),
    "Q2_K": (0.53, 0.18),
}
GGUF_LOSSES = {
    "Q8_0": (0.015, 0.92),
    **dict.fromkeys(["Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"], (0.7, 0.55)),
    **dict.fromkeys(["IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"], (0.7, 0.55)),
}


def default_engine_kl(target: Target[Any]) -> float:
    # The integer kernels round activations to 8 bits, at strict precision too. That costs most in GPT-2's head,
    # whose input has a few huge channels.
    rounded_head = target.recipe.head != "none" or target.options.gguf_type
    if target.model.head_outliers and rounded_head:
        return 0.12
    if target.recipe.format != "none" or rounded_head:
        return 0.015
    return {"F32": STRICT_KL, "F16": 3e-4, "BF16": 0.003}[target.options.float_type]
