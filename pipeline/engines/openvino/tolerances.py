"""How far a sound OpenVINO engine may be from its checkpoint."""

from typing import Any

from pipeline.engines.base import STRICT_KL, Target


def default_engine_kl(target: Target[Any]) -> float:
    if target.options.strict:
        return STRICT_KL
    properties = target.options.properties()
    rounds = properties["KV_CACHE_PRECISION"] == "u8" or properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] != "0"
    return 0.01 if rounds else 0.001
