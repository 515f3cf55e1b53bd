"""Qwen3.5: linear attention in three layers of four, and gated attention in the fourth."""

from collections.abc import Callable
from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.feed_forward import Experts, Mlp
from pipeline.models.mixers import DeltaNet
from pipeline.models.parts import FULL, Parts, projections
from pipeline.models.pieces import Projection
from pipeline.models.rope import rope_parameters

DEFAULTS: Json = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_LINEAR = "linear_attention"


def describe(config: Json) -> Decoder:
    parts = Parts("qwen3_5_text", DEFAULTS | config, norm_offset=1.0)
    return decoder(parts, parts.mlp)


def decoder(parts: Parts, ffn: Callable[[int], Mlp | Experts]) -> Decoder:
    config = parts.config
    parts.require(hidden_act="silu", attn_output_gate=True)
    # An image has three positions, each for a section of the head. In a text, all three are the same.
    given = {key: value for key, value in rope_parameters(config).items() if not key.startswith("mrope_")}
    rope = parts.rope(given, partial=True)

    def block(layer: int) -> Block:
        default = _LINEAR if (layer + 1) % config["full_attention_interval"] else FULL
        if parts.layer_type(layer, default, (FULL, _LINEAR)) == _LINEAR:
            return parts.block(layer, _delta_net(parts, layer), ffn(layer))
        bias = bool(config.get("attention_bias"))
        attention = parts.attention(layer, rope, qkv_bias=bias, o_bias=bias, qk_norm=True)
        gated = replace(attention, q=replace(attention.q, rows=2 * attention.q.rows), gated=True)
        return parts.block(layer, gated, ffn(layer))

    return parts.decoder(block)


def _delta_net(parts: Parts, layer: int) -> DeltaNet:
    config = parts.config
    module = f"model.layers.{layer}.linear_attn"
    value_heads = config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = value_heads * config["linear_value_head_dim"]
    names = [f"{module}.in_proj_qkv", f"{module}.in_proj_z"]
    qkv, z = projections(names, [2 * keys + values, values], parts.hidden, bias=False)
    return DeltaNet(
        module=module,
        qkv=qkv,
        z=z,
        a=parts.steering(f"{module}.in_proj_a", value_heads),
        b=parts.steering(f"{module}.in_proj_b", value_heads),
        o=Projection(module=f"{module}.out_proj", rows=parts.hidden, columns=values, bias=False),
        norm=replace(parts.norm(f"{module}.norm"), offset=0.0),
        kernel=config["linear_conv_kernel_dim"],
        key_heads=config["linear_num_key_heads"],
        key_dim=config["linear_key_head_dim"],
        value_heads=value_heads,
        value_dim=config["linear_value_head_dim"],
    )


FAMILY = Family(describe)
