"""How far a sound llama.cpp engine may be from the weights in its file."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target


def default_engine_kl(target: Target[Any]) -> float:
    # The integer kernels round activations to 8 bits, at strict precision too. That costs most in GPT-2's head,
    # whose input has a few huge channels.
    if target.model.family == "gpt2" and target.recipe.head != "none":
        return 0.12
    if target.recipe.format != "none" or target.recipe.head != "none":
        return 0.015
    return {"F32": STRICT_KL, "F16": 3e-4, "BF16": 0.003}[target.options.float_type]
