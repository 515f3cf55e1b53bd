"""OLMo 3: OLMo 2, with a window in three layers of four. Only the others scale their RoPE."""

from pipeline.models.decoder import Block, Decoder
from pipeline.models.families import olmo2
from pipeline.models.family import Family, Json
from pipeline.models.parts import FULL, SLIDING, Parts

_THETA = 5e5
_DEFAULTS: Json = olmo2.DEFAULTS | {"sliding_window": 4096, "rope_theta": _THETA}


def describe(config: Json) -> Decoder:
    config = _DEFAULTS | config
    parts = Parts("olmo3", config)
    full_rope = parts.typed_rope(FULL, config["rope_theta"])
    sliding_rope = parts.typed_rope(SLIDING, _THETA)  # transformers gives `rope_theta` to the full layers alone

    def block(layer: int) -> Block:
        window = parts.window(layer, slides=(layer + 1) % 4 != 0)
        attention = olmo2.attention(parts, layer, sliding_rope if window else full_rope, window)
        return parts.post_normed_block(layer, attention, parts.mlp(layer), pre_norms=False)

    return parts.decoder(block)


FAMILY = Family(describe)
