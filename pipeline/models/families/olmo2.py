"""OLMo 2: norms after each step and not before it, and norms on queries and keys that span all heads."""

from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.mixers import Attention
from pipeline.models.parts import Parts
from pipeline.models.pieces import Rope

DEFAULTS: Json = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def describe(config: Json) -> Decoder:
    parts = Parts("olmo2", DEFAULTS | config)
    rope = parts.rope()

    def block(layer: int) -> Block:
        return parts.post_normed_block(layer, attention(parts, layer, rope), parts.mlp(layer), pre_norms=False)

    return parts.decoder(block)


def attention(parts: Parts, layer: int, rope: Rope, window: int | None = None) -> Attention:
    bias = bool(parts.config.get("attention_bias"))
    by_head = parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias, qk_norm=True)
    return replace(by_head, norms_span_heads=True)


FAMILY = Family(describe)
