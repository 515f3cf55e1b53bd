"""Mistral: one sliding window, or none, for all layers."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("mistral", config)
    parts.require(layer_types=None)
    rope = parts.rope()

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, window=config["sliding_window"])
        return parts.block(layer, attention, parts.mlp(layer))

    return parts.decoder(block)


FAMILY = Family(describe)
