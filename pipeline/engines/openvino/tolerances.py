"""How far a sound OpenVINO engine may be from its checkpoint."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target


def default_engine_kl(target: Target[Any]) -> float:
    if target.options.strict:
        return STRICT_KL
    properties = target.options.properties()
    rounds = properties["KV_CACHE_PRECISION"] == "u8" or properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] != "0"
    # The 16-bit cache measures up to 1.3e-5 on SmolLM2-135M, SmolLM2-360M and GPT-2, in every format. The limit for
    # 8-bit activations or an 8-bit cache (1.5e-5) goes by llama.cpp, whose like rounding measures up to 0.006.
    return 0.01 if rounds else 0.001
