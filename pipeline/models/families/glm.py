"""GLM, as transformers names ChatGLM2 and its successors: RoPE on neighbouring channels of half of each head."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts

_DEFAULTS: Json = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-07,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("chatglm", config)
    rope = parts.rope(interleaved=True, partial=True)

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, qkv_bias=bool(config["attention_bias"]))
        return parts.block(layer, attention, parts.mlp(layer, fused=True))

    return parts.decoder(block)


FAMILY = Family(describe)
