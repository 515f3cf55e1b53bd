"""Qwen2, with Qwen1.5 and 2.5: biases on queries, keys and values, and perhaps a window in the upper layers."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    parts = Parts("qwen2", config)
    rope = parts.rope()

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=layer >= config["max_window_layers"])
        attention = parts.attention(layer, rope, window=window, qkv_bias=True)
        return parts.block(layer, attention, parts.mlp(layer))

    return parts.decoder(block)


FAMILY = Family(describe)
