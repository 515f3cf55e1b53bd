"""LFM2: short gated convolutions in most layers, and attention in the others."""

import math
from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Mlp
from pipeline.models.mixers import Attention, ShortConv
from pipeline.models.parts import FULL, Parts, projections
from pipeline.models.pieces import Projection, Rope

_DEFAULTS: Json = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
_CONV = "conv"


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    tied = config.get("tie_embedding", config["tie_word_embeddings"])
    parts = Parts("lfm2", config | {"rms_norm_eps": config["norm_eps"], "tie_word_embeddings": tied})
    rope = parts.rope()
    attending = config.get("full_attn_idxs")

    def block(layer: int) -> Block:
        prefix = f"model.layers.{layer}"
        kind = parts.layer_type(layer, FULL if attending is None or layer in attending else _CONV, (FULL, _CONV))
        return Block(
            mixer_norm=parts.norm(f"{prefix}.operator_norm"),
            mixer=_convolution(parts, f"{prefix}.conv") if kind == _CONV else _attention(parts, layer, rope),
            ffn_norm=parts.norm(f"{prefix}.ffn_norm"),
            ffn=_mlp(parts, f"{prefix}.feed_forward"),
        )

    return replace(parts.decoder(block), final_norm=parts.norm("model.embedding_norm"))


def _attention(parts: Parts, layer: int, rope: Rope) -> Attention:
    attention = parts.attention(layer, rope)
    return replace(
        attention,
        o=replace(attention.o, module=f"{attention.module}.out_proj"),
        q_norm=parts.norm(f"{attention.module}.q_layernorm"),
        k_norm=parts.norm(f"{attention.module}.k_layernorm"),
    )


def _convolution(parts: Parts, module: str) -> ShortConv:
    bias = bool(parts.config.get("conv_bias"))
    return ShortConv(
        module=module,
        input=Projection(module=f"{module}.in_proj", rows=3 * parts.hidden, columns=parts.hidden, bias=bias),
        o=Projection(module=f"{module}.out_proj", rows=parts.hidden, columns=parts.hidden, bias=bias),
        kernel=parts.config["conv_L_cache"],
    )


def _mlp(parts: Parts, module: str) -> Mlp:
    config = parts.config
    width = config.get("block_ff_dim", parts.ffn)
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if config["block_ffn_dim_multiplier"] is not None:
            step = config["block_multiple_of"]
            width = step * math.ceil(int(config["block_ffn_dim_multiplier"] * width) / step)
    gate, up = projections([f"{module}.w1", f"{module}.w3"], [width, width], parts.hidden, bias=False)
    down = Projection(module=f"{module}.w2", rows=parts.hidden, columns=width, bias=False)
    return Mlp(gate=gate, up=up, down=down, activation="silu")


FAMILY = Family(describe)
