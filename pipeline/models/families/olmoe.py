"""OLMoE: OLMo 2's attention, and a mixture of experts, with a norm before each."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.families import olmo2
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = olmo2.DEFAULTS | {"max_position_embeddings": 4096, "num_experts": 64, "num_experts_per_tok": 8}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("olmoe", config)
    parts.require(clip_qkv=None)
    rope = parts.rope()
    count = config.get("num_local_experts") or config["num_experts"]

    def block(layer: int) -> Block:
        experts = parts.experts(layer, count, parts.ffn, normalize=bool(config.get("norm_topk_prob")))
        return parts.block(layer, olmo2.attention(parts, layer, rope), experts)

    return parts.decoder(block)


FAMILY = Family(describe)
