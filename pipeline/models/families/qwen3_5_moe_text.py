"""Qwen3.5 with Qwen2's experts in every layer."""

from functools import partial

from pipeline.models.decoder import Decoder
from pipeline.models.families import qwen2_moe, qwen3_5_text
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = qwen3_5_text.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(config: Json) -> Decoder:
    parts = Parts("qwen3_5_moe_text", _DEFAULTS | config, norm_offset=1.0)
    return qwen3_5_text.decoder(parts, partial(qwen2_moe.experts, parts, normalize=True))


FAMILY = Family(describe)
