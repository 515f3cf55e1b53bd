"""Granite: Llama, with a multiplier on its embeddings, its attention scores, its updates and its logits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Experts, Mlp
from pipeline.models.parts import Parts

DEFAULTS: Json = {
    "max_position_embeddings": 2048,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def describe(config: Json) -> Decoder:
    parts = Parts("granite", DEFAULTS | config)
    return decoder(parts, partial(parts.mlp, bias=bool(config.get("mlp_bias"))))


def decoder(parts: Parts, ffn: Callable[[int], Mlp | Experts]) -> Decoder:
    config = parts.config
    rope = parts.rope()
    bias = bool(config.get("attention_bias"))

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, qkv_bias=bias, o_bias=bias)
        attention = replace(attention, scale=config["attention_multiplier"])
        return replace(parts.block(layer, attention, ffn(layer)), residual_gain=config["residual_multiplier"])

    gains = {"input_gain": config["embedding_multiplier"], "logit_gain": 1 / config["logits_scaling"]}
    return replace(parts.decoder(block), **gains)


FAMILY = Family(describe)
