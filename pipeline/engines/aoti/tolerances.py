"""How far a sound AOTInductor engine may be from its checkpoint."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target


def default_engine_kl(target: Target[Any]) -> float:
    recipe = target.recipe
    # The least difference tips an activation into the next FP8 value, and later layers then round otherwise
    # too. So a sound engine is about as far from the simulation as that is from the original: up to 0.033 on
    # SmolLM2-135M, SmolLM2-360M and GPT-2, and 0.005 for the cache alone.
    if "fp8" in (recipe.format, recipe.kv_cache):
        return 0.1 if recipe.format == "fp8" else 0.02
    # float32 measures under 1e-7 on those three. On SmolLM2-135M, float16 measures 1e-5 and bfloat16 6e-4.
    return {"float32": STRICT_KL, "float16": 3e-4, "bfloat16": 3e-3}[target.options.compute_type(target.model)]
