"""Granite with a mixture of experts in every layer."""

from pipeline.models.decoder import Decoder
from pipeline.models.families import granite
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Experts
from pipeline.models.parts import Parts

_DEFAULTS: Json = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def describe(config: Json) -> Decoder:
    parts = Parts("granitemoe", _DEFAULTS | config)

    def experts(layer: int) -> Experts:
        count = parts.config["num_local_experts"]
        return parts.experts(layer, count, parts.ffn, normalize=True, name="block_sparse_moe", router="router")

    return granite.decoder(parts, experts)


FAMILY = Family(describe)
