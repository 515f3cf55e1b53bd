"""Mixtral: Mistral with a mixture of experts in every layer."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("mixtral", config)
    rope = parts.rope()
    count = config.get("num_experts") or config["num_local_experts"]

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, window=config.get("sliding_window"))
        return parts.block(layer, attention, parts.experts(layer, count, parts.ffn, normalize=True))

    return parts.decoder(block)


FAMILY = Family(describe)
