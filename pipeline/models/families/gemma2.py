"""Gemma 2: norms before and after each step, soft caps, and a window in every other layer."""

from collections.abc import Callable
from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

DEFAULTS: Json = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_DEFAULTS = DEFAULTS | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("gemma2", config, norm_offset=1.0, activation_key="hidden_activation")
    parts.require(use_bidirectional_attention=False)
    rope = parts.rope()
    bias = bool(config.get("attention_bias"))

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=layer % 2 == 0)
        attention = replace(
            parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias),
            scale=config["query_pre_attn_scalar"] ** -0.5,
            softcap=config["attn_logit_softcapping"],
        )
        return parts.post_normed_block(layer, attention, parts.mlp(layer), pre_norms=True)

    return decoder(parts, block)


def decoder(parts: Parts, block: Callable[[int], Block]) -> Decoder:
    """What surrounds the blocks of every Gemma."""
    softcap = parts.config.get("final_logit_softcapping")
    return replace(parts.decoder(block), embedding_gain=parts.hidden**0.5, logit_softcap=softcap)


FAMILY = Family(describe)
