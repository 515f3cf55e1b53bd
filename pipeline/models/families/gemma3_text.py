"""Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE of their own in the layers that have a window."""

from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.families import gemma2
from pipeline.models.family import Family, Json
from pipeline.models.parts import FULL, SLIDING, Parts

_DEFAULTS: Json = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("gemma3_text", config, norm_offset=1.0, activation_key="hidden_activation")
    parts.require(use_bidirectional_attention=False, attn_logit_softcapping=None)
    full_rope = parts.typed_rope(FULL, config["rope_theta"])
    sliding_rope = parts.typed_rope(SLIDING, config["rope_local_base_freq"])
    bias = bool(config.get("attention_bias"))

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=(layer + 1) % config["sliding_window_pattern"] != 0)
        rope = sliding_rope if window else full_rope
        attention = parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias, qk_norm=True)
        attention = replace(attention, scale=config["query_pre_attn_scalar"] ** -0.5)
        return parts.post_normed_block(layer, attention, parts.mlp(layer), pre_norms=True)

    return gemma2.decoder(parts, block)


FAMILY = Family(describe)
