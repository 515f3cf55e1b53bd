"""Llama, with Vicuna and SmolLM2."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {"max_position_embeddings": 2048}


def describe(config: Json) -> Decoder:
    parts = Parts("llama", _DEFAULTS | config)
    rope = parts.rope()
    bias = bool(config.get("attention_bias"))

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, qkv_bias=bias, o_bias=bias)
        return parts.block(layer, attention, parts.mlp(layer, bias=bool(config.get("mlp_bias"))))

    return parts.decoder(block)


FAMILY = Family(describe)
