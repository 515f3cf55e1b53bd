"""Qwen3: norms on queries and keys, and perhaps a window in the upper layers."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    parts = Parts("qwen3", config)
    rope = parts.rope()
    bias = bool(config.get("attention_bias"))

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=layer >= config["max_window_layers"])
        attention = parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias, qk_norm=True)
        return parts.block(layer, attention, parts.mlp(layer))

    return parts.decoder(block)


FAMILY = Family(describe)
