"""What llama.cpp's graphs take for granted, beyond the features of `layout.py`."""

from collections.abc import Iterator

from pipeline.engines.llama_cpp.layout import LAYOUTS, require_head
from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Decoder
from pipeline.models.features import Feature
from pipeline.models.feed_forward import Clamp
from pipeline.models.mixers import DeltaNet, LatentAttention, SharedAttention

_CLAMP = Clamp(limit=7.0, slope=1.702)
_DEPTHS_WITHOUT_QUERY_RANK = (26, 27)  # llama.cpp takes these for DeepSeek V2 Lite


def require_fit(decoder: Decoder) -> None:
    require_head(decoder)
    for assumption in _broken_assumptions(decoder):
        raise UnsupportedError(f"config.json: in {decoder.family} models, llama.cpp {assumption}.")


def _broken_assumptions(decoder: Decoder) -> Iterator[str]:
    layout = LAYOUTS[decoder.family]
    absent = layout.always - decoder.features
    yield from (f"always computes {feature.value}" for feature in Feature if feature in absent)
    if layout.name == "olmoe" and any(mixer.heads != mixer.kv_heads for mixer in decoder.attentions):
        yield "needs as many key heads as query heads (num_key_value_heads)"
    epsilons = {norm.eps for block in decoder.blocks for norm in block.norms.values()}
    if Feature.DELTA_NET in decoder.features:
        epsilons.add(DeltaNet.unit_eps)
    if len(epsilons) > 1:
        yield f"has one rms_norm_eps for all norms, and this model's are {' and '.join(map(str, sorted(epsilons)))}"
    yield from _of_positions(decoder)
    yield from _of_blocks(decoder)


def _of_positions(decoder: Decoder) -> Iterator[str]:
    layout = LAYOUTS[decoder.family]
    for number, block in enumerate(decoder.blocks, 1):
        if layout.nope_interval and (block.mixer.rope is None) != (number % layout.nope_interval == 0):
            yield (
                f"leaves out RoPE in one of every {layout.nope_interval} layers, and cannot follow other "
                "no_rope_layers or another no_rope_layer_interval"
            )
    sliding = [mixer.rope for mixer in decoder.attentions if mixer.window and mixer.rope]
    if layout.name in ("gemma3", "gemma4", "olmo2") and any(rope.kind != "default" for rope in sliding):
        yield "does not scale the RoPE of layers with a window (rope_parameters)"
    if layout.name == "olmo2" and len({rope.theta for rope in decoder.ropes}) > 1:
        yield "has one rope_theta for all layers"
    sizes = {(bool(mixer.window), mixer.head_dim) for mixer in decoder.attentions}
    if len(sizes) > len(dict(sizes)):
        yield "has one head_dim for each type of layer (per_layer_config)"


def _of_blocks(decoder: Decoder) -> Iterator[str]:
    cached = sum(not isinstance(block.mixer, SharedAttention) for block in decoder.blocks)
    for block in decoder.blocks:
        mixer = block.mixer
        if isinstance(mixer, SharedAttention) and mixer.source != cached - (2 if mixer.window else 1):
            yield "shares the caches of a layer with a window and of the full one after it (num_kv_shared_layers)"
        if isinstance(mixer, DeltaNet) and mixer.key_dim != mixer.value_dim:
            yield "needs linear_key_head_dim and linear_value_head_dim to be equal"
        if isinstance(mixer, LatentAttention) and mixer.q_a and decoder.layers in _DEPTHS_WITHOUT_QUERY_RANK:
            yield f"ignores q_lora_rank if there are {decoder.layers} layers"
        if block.experts and block.experts.clamp not in (None, _CLAMP):
            yield f"has a swiglu_limit of {_CLAMP.limit} and a swiglu_alpha of {_CLAMP.slope}"
