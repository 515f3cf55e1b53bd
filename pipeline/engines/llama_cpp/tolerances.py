"""How far a sound llama.cpp engine may be from the weights in its file. See `benchmarks/tolerances.py`."""

import re
from typing import Any

from pipeline.engines.base import STRICT_KL, Target

# The error that each tensor type allows a weight: the largest, and the root mean square, as shares of its block's peak.
# Each is about 1.3 times the worst matrix of SmolLM2-135M, SmolLM2-360M and GPT-2.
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
WEIGHTED_RMS = 1.5  # a further margin with an importance matrix, whose errors depend on the text too
# For each file type, the largest KL and the least top-1 agreement that it may cost. Against the worst of those three
# models, each allows about three times the KL, and nearly twice as many other top tokens.
GGUF_LOSSES = {
    "Q8_0": (0.015, 0.92),
    "Q6_K": (0.03, 0.87),
    "Q5_K_M": (0.1, 0.78),
    "Q5_K_S": (0.15, 0.75),
    "Q5_1": (0.15, 0.75),
    "Q5_0": (0.17, 0.75),
    "Q4_K_M": (0.17, 0.72),
    "Q4_K_S": (0.28, 0.68),
    "Q4_1": (0.6, 0.58),
    "Q4_0": (0.65, 0.55),
    "IQ4_NL": (0.45, 0.6),
    "IQ4_XS": (0.45, 0.6),
    "Q3_K_L": (0.4, 0.58),
    "Q3_K_M": (0.5, 0.55),
    "Q3_K_S": (1.0, 0.45),
    "Q2_K": (1.4, 0.35),
}


def default_engine_kl(target: Target[Any]) -> float:
    # The integer kernels round activations to 8 bits, at strict precision too. That measures up to 0.006 on the three
    # models, and 0.044 with a rounded head in GPT-2, whose input has a few huge channels.
    if target.model.head_outliers and target.recipe.head != "none":
        return 0.12
    # These kernels round 256 inputs to one scale. Their worst 16 positions measure up to 0.092, on GPT-2 in Q3_K_S.
    if re.search("_K|_XS", target.options.gguf_type or "") or target.recipe.method.search:
        return 0.03
    if target.recipe.rounds or target.options.gguf_type:
        return 0.015
    # F16 measures up to 1.3e-5, on GPT-2. BF16 measures 2e-4 on SmolLM2-135M.
    return {"F32": STRICT_KL, "F16": 3e-4, "BF16": 0.003}[target.options.float_type]
