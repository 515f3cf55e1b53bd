"""Qwen2 with experts, as in Qwen1.5-MoE: Qwen2's attention, and a shared expert that has a gate of its own."""

from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Experts
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 16,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    parts = Parts("qwen2_moe", config)
    rope = parts.rope()

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=layer % 2 == 0 and layer < config["max_window_layers"])
        attention = parts.attention(layer, rope, window=window, qkv_bias=bool(config["qkv_bias"]))
        if not has_experts(config, layer):
            return parts.block(layer, attention, parts.mlp(layer))
        return parts.block(layer, attention, experts(parts, layer, normalize=bool(config.get("norm_topk_prob"))))

    return parts.decoder(block)


def has_experts(config: Json, layer: int) -> bool:
    in_step = (layer + 1) % config.get("decoder_sparse_step", 1) == 0
    return in_step and config["num_experts"] > 0 and layer not in (config.get("mlp_only_layers") or ())


def experts(parts: Parts, layer: int, *, normalize: bool) -> Experts:
    config = parts.config
    return replace(
        parts.experts(layer, config["num_experts"], config["moe_intermediate_size"], normalize=normalize),
        shared=parts.mlp(layer, name="mlp.shared_expert", width=config["shared_expert_intermediate_size"]),
        shared_gate=parts.steering(f"model.layers.{layer}.mlp.shared_expert_gate", 1),
    )


FAMILY = Family(describe)
