"""SmolLM3: Llama, with some layers that do not rotate their queries and keys."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "sliding_window": None,
    "tie_word_embeddings": True,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("smollm3", config)
    rope = parts.rope()
    bias = bool(config.get("attention_bias"))

    def block(layer: int) -> Block:
        rotates = _has_rope(config, layer)
        window = parts.window(layer, slides=bool(config.get("use_sliding_window")) and not rotates)
        attention = parts.attention(layer, rope if rotates else None, window=window, qkv_bias=bias, o_bias=bias)
        return parts.block(layer, attention, parts.mlp(layer, bias=bool(config.get("mlp_bias"))))

    return parts.decoder(block)


def _has_rope(config: Json, layer: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if config.get("no_rope_layers") is None:
        return (layer + 1) % config["no_rope_layer_interval"] != 0
    return bool(config["no_rope_layers"][layer])


FAMILY = Family(describe)
