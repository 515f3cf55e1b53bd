"""Phi-3: fused projections, and RoPE that may cover a part of each head."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.family import Family, Json
from pipeline.models.parts import Parts
from pipeline.models.pieces import RopeKind

_DEFAULTS: Json = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_ROPE_ALIASES: dict[str, RopeKind] = {"su": "longrope", "yarn": "longrope"}  # its first releases called the scaling so


def describe(config: Json) -> Decoder:
    parts = Parts("phi3", _DEFAULTS | config)
    rope = parts.rope(partial=True, aliases=_ROPE_ALIASES)

    def block(layer: int) -> Block:
        attention = parts.attention(layer, rope, window=config.get("sliding_window"), fused=True)
        return parts.block(layer, attention, parts.mlp(layer, fused=True))

    return parts.decoder(block)


FAMILY = Family(describe)
