"""gpt-oss: learned attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Clamp
from pipeline.models.parts import Parts
from pipeline.models.rope import rope_parameters

_DEFAULTS: Json = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
_ROPE: Json = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config | {"hidden_act": "silu"}  # transformers does not read that field
    parts = Parts("gpt_oss", config)
    rope = parts.rope(rope_parameters(config) or _ROPE)
    bias = bool(config["attention_bias"])
    count = config.get("num_experts") or config["num_local_experts"]
    clamp = Clamp(limit=config["swiglu_limit"], slope=config["swiglu_alpha"])

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=layer % 2 == 0)
        attention = replace(parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias), sinks=True)
        experts = parts.experts(layer, count, parts.ffn, normalize=True, router="router")
        router = replace(experts.router, scores=replace(experts.router.scores, bias=True))
        return parts.block(layer, attention, replace(experts, router=router, bias=True, clamp=clamp))

    return parts.decoder(block)


FAMILY = Family(describe)
