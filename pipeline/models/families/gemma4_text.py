"""Gemma 4: larger heads in layers of full attention, caches that later layers share, and an input for each layer."""

from dataclasses import fields, replace

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.decoder import Block, Decoder, LayerInput, LayerInputs
from pipeline.models.families import gemma2
from pipeline.models.family import Family, Json
from pipeline.models.mixers import Attending, Attention, SharedAttention
from pipeline.models.parts import FULL, SLIDING, Parts

_DEFAULTS: Json = gemma2.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "num_kv_shared_layers": 0,
}
_ROPES: Json = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = _parts(config)
    parts.require(enable_moe_block=False, use_bidirectional_attention="vision")
    last = config["num_hidden_layers"] - 1
    # transformers gives the last layer full attention, whatever the config says.
    types = [*(parts.layer_type(layer, SLIDING if (layer + 1) % 6 else FULL) for layer in range(last)), FULL]
    unshared = len(types) - config["num_kv_shared_layers"]
    if set(types[: max(unshared, 0)]) != set(types):
        raise InputError("config.json: num_kv_shared_layers leaves some layers no cache to read.", "Lower it.")
    sources = {kind: layer for layer, kind in enumerate(types[:unshared])}
    width = config["hidden_size_per_layer_input"]

    def block(layer: int) -> Block:
        shares = layer >= unshared
        attention = _attention(config, layer, types[layer])
        mixer = _sharing(attention, sources[types[layer]]) if shares else attention
        mlp = parts.mlp(layer, width=parts.ffn * (2 if shares and config.get("use_double_wide_mlp") else 1))
        return replace(
            parts.post_normed_block(layer, mixer, mlp, pre_norms=True),
            layer_input=_layer_input(parts, layer, width) if width else None,
            output_gain=f"model.layers.{layer}.layer_scalar",
        )

    return replace(gemma2.decoder(parts, block), layer_inputs=_layer_inputs(parts, width) if width else None)


def _parts(config: Json) -> Parts:
    return Parts("gemma4_text", config | {"per_layer_config": None}, activation_key="hidden_activation")


def _layer_fields(config: Json, layer: int, kind: str) -> Json:
    """What differs in this layer. The makers' configs have fields for that, and transformers saves a table."""
    if "per_layer_config" in config:
        own = {int(key): value for key, value in (config["per_layer_config"] or {}).items()}.get(layer, {})
        if unknown := sorted(own.keys() - _LAYER_FIELDS):
            raise UnsupportedError(f"config.json: {unknown[0]} in per_layer_config is not supported.")
        return own
    if kind == SLIDING:
        return {}
    kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    return {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads or config["num_key_value_heads"]}


def _attention(config: Json, layer: int, kind: str) -> Attention:
    parts = _parts(config | _layer_fields(config, layer, kind))
    rope = parts.rope((config.get("rope_parameters") or _ROPES)[kind])
    window = config["sliding_window"] if kind == SLIDING else None
    bias = bool(config.get("attention_bias"))
    attention = parts.attention(layer, rope, window=window, qkv_bias=bias, o_bias=bias, qk_norm=True)
    return replace(
        attention,
        scale=1.0,
        v=attention.k if config.get("attention_k_eq_v") and kind == FULL else attention.v,
        v_norm=replace(parts.norm(f"{attention.module}.v_norm"), weighted=False),
    )


def _sharing(attention: Attention, source: int) -> SharedAttention:
    return SharedAttention(**{field.name: getattr(attention, field.name) for field in fields(Attending)}, source=source)


def _layer_input(parts: Parts, layer: int, width: int) -> LayerInput:
    prefix = f"model.layers.{layer}"
    return LayerInput(
        gate=parts.steering(f"{prefix}.per_layer_input_gate", width),
        out=replace(parts.steering(f"{prefix}.per_layer_projection", parts.hidden), columns=width),
        norm=parts.norm(f"{prefix}.post_per_layer_input_norm"),
        activation=parts.activation(),
    )


def _layer_inputs(parts: Parts, width: int) -> LayerInputs:
    return LayerInputs(
        embedding="model.embed_tokens_per_layer",
        projection=parts.steering("model.per_layer_model_projection", parts.config["num_hidden_layers"] * width),
        norm=parts.norm("model.per_layer_projection_norm"),
        width=width,
    )


FAMILY = Family(describe)
