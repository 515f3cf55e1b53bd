"""Ministral 3: Mistral, with queries that grow a little at each multiple of the length that it was trained on."""

from dataclasses import replace

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.mixers import Temperature
from pipeline.models.parts import Parts
from pipeline.models.rope import rope_parameters

_DEFAULTS: Json = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}
_ROPE: Json = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("ministral3", config)
    parts.require(layer_types=None)
    given = rope_parameters(config) or dict(_ROPE)
    given.pop("max_position_embeddings", None)
    gain = given.pop("llama_4_scaling_beta")
    temperature = Temperature(gain=gain, period=given["original_max_position_embeddings"]) if gain else None
    rope = parts.rope(given)

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, window=config.get("sliding_window"))
        return parts.block(layer, replace(attention, temperature=temperature), parts.mlp(layer))

    return parts.decoder(block)


FAMILY = Family(describe)
