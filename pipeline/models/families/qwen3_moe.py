"""Qwen3 with experts. None is shared."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.families import qwen2_moe
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    config["num_experts"] = config.get("num_local_experts", config["num_experts"])  # as transformers saves it
    parts = Parts("qwen3_moe", config)
    rope = parts.rope()
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    bias = bool(config.get("attention_bias"))
    normalize = bool(config.get("norm_topk_prob"))

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias, qk_norm=True)
        if not qwen2_moe.has_experts(config, layer):
            return parts.block(layer, attention, parts.mlp(layer))
        experts = parts.experts(layer, config["num_experts"], config["moe_intermediate_size"], normalize=normalize)
        return parts.block(layer, attention, experts)

    return parts.decoder(block)


FAMILY = Family(describe)
