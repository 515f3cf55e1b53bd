"""The keys of a GGUF file that tell llama.cpp a model's sizes and constants."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gguf

from pipeline.engines.llama_cpp.layout import LAYOUTS, Layout
from pipeline.models.decoder import Decoder
from pipeline.models.feed_forward import Experts
from pipeline.models.mixers import Attending, DeltaNet, LatentAttention, SharedAttention, ShortConv
from pipeline.models.pieces import Rope

Keys = dict[str, Any]  # without the architecture's name, which comes before each


def write_metadata(writer: gguf.GGUFWriter, decoder: Decoder) -> None:
    layout = LAYOUTS[decoder.family]
    keys = _sizes(decoder, layout) | _constants(decoder, layout) | _attention(decoder, layout)
    keys |= _experts(decoder) | _recurrence(decoder)
    add: dict[type, Callable[[str, Any], None]] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        add[type(value)](f"{layout.name}.{key}", value)


def rope_divisors(decoder: Decoder) -> Sequence[float] | None:
    """For the layout's `rope_tensors`. None if keys tell the scaling, or there is none."""
    layout = LAYOUTS[decoder.family]
    rope = _main_attention(decoder).rope
    if rope is None or not layout.rope_tensors:
        return None
    return rope.slowdown if (_is_scaled(rope) and rope.kind != "linear") or "rope_freqs" in layout.required else None


def _is_scaled(rope: Rope) -> bool:
    return set(rope.slowdown) != {1.0}


def _main_attention(decoder: Decoder) -> Attending:
    """The one that plain keys describe: with RoPE and without a window, if there is such a one."""
    return min(decoder.attentions, key=lambda mixer: (mixer.rope is None, bool(mixer.window)))


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _sizes(decoder: Decoder, layout: Layout) -> Keys:
    # Up to how many tokens the file computes what the model does.
    lengths = (decoder.max_positions, layout.window_limit(decoder), *(rope.valid_up_to for rope in decoder.ropes))
    widths = [block.ffn.width if isinstance(block.ffn, Experts) else block.ffn.up.rows for block in decoder.blocks]
    return {
        "vocab_size": decoder.vocab,
        "context_length": min(length for length in lengths if length),
        "block_count": decoder.layers,
        "embedding_length": decoder.hidden,
        "feed_forward_length": _one_or_each(widths),
    }


def _constants(decoder: Decoder, layout: Layout) -> Keys:
    attention = _main_attention(decoder)
    norm = decoder.final_norm
    keys: Keys = {
        "attention.layer_norm_epsilon" if norm.kind == "layer" else "attention.layer_norm_rms_epsilon": float(norm.eps)
    }
    if "attention.scale" in layout.required:
        keys["attention.scale"] = float(attention.scale)
    # Each with the value that changes nothing.
    for key, value, neutral in (
        ("embedding_scale", float(decoder.input_gain), 1),
        ("residual_scale", float(decoder.blocks[0].residual_gain), 1),
        ("logit_scale", 1 / decoder.logit_gain, 1),
        ("attn_logit_softcapping", float(attention.softcap or 0), 0),
        ("final_logit_softcapping", float(decoder.logit_softcap or 0), 0),
        ("embedding_length_per_layer_input", decoder.layer_inputs.width if decoder.layer_inputs else 0, 0),
    ):
        if value != neutral or key in layout.required:
            keys[key] = value
    return keys


def _attention(decoder: Decoder, layout: Layout) -> Keys:
    main = _main_attention(decoder)
    mixers = [block.mixer for block in decoder.blocks]
    # llama.cpp knows a convolution by its having no key heads, and linear attention by a key of its own.
    kv_heads = [0 if isinstance(mixer, ShortConv) else getattr(mixer, "kv_heads", main.kv_heads) for mixer in mixers]
    keys: Keys = {
        "attention.head_count": main.heads,
        "attention.head_count_kv": _one_or_each(kv_heads),
        "attention.key_length": main.head_dim,
        "attention.value_length": main.value_dim,
    }
    if main.rope:
        keys |= _rope(main.rope, by_tensor=rope_divisors(decoder) is not None)
    if main.temperature:
        keys["attention.temperature_scale"] = float(main.temperature.gain)
        keys["rope.scaling.original_context_length"] = main.temperature.period
    if isinstance(main, LatentAttention):
        keys["attention.q_lora_rank"] = main.q_a.rows if main.q_a else 0
        keys["attention.kv_lora_rank"] = main.kv_b.columns
    if sharing := sum(isinstance(mixer, SharedAttention) for mixer in mixers):
        keys["attention.shared_kv_layers"] = sharing
    sliding = next((mixer for mixer in decoder.attentions if mixer.window), None)
    if sliding and sliding.rope and not layout.window_limit(decoder):
        keys |= {
            "attention.sliding_window": sliding.window,
            "attention.sliding_window_pattern": [bool(mixer.window) for mixer in mixers],
            "attention.key_length_swa": sliding.head_dim,
            "attention.value_length_swa": sliding.value_dim,
            "rope.dimension_count_swa": sliding.rope.dims,
            "rope.freq_base_swa": sliding.rope.theta,
        }
    return keys


def _rope(rope: Rope, *, by_tensor: bool) -> Keys:
    """The frequencies alone. The magnitude is in the query weights; see `folding.py`."""
    keys: Keys = {"rope.dimension_count": rope.dims, "rope.freq_base": rope.theta}
    if by_tensor or not _is_scaled(rope):
        return keys
    keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
    if rope.kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope.original_length
        # This cancels the magnitude that llama.cpp derives from the factor.
        keys["rope.scaling.attn_factor"] = 1 / (1 + 0.1 * math.log(max(rope.factor, 1)))
    return keys


def _experts(decoder: Decoder) -> Keys:
    mixtures = [block.experts for block in decoder.blocks if block.experts]
    if not mixtures:
        return {}
    experts = mixtures[0]
    router = experts.router
    keys: Keys = {
        "expert_count": experts.count,
        "expert_used_count": router.chosen,
        "expert_feed_forward_length": experts.width,
    }
    if experts.shared:
        keys["expert_shared_feed_forward_length"] = experts.shared.up.rows
    if experts.shared and router.scoring == "sigmoid":
        keys |= {
            "leading_dense_block_count": decoder.layers - len(mixtures),
            "expert_shared_count": experts.shared.up.rows // experts.width,
            "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
            "expert_weights_norm": router.normalize,
            "expert_weights_scale": float(router.gain),
            "expert_group_count": router.groups,
            "expert_group_used_count": router.chosen_groups,
        }
    return keys


def _recurrence(decoder: Decoder) -> Keys:
    mixers = [block.mixer for block in decoder.blocks]
    mixer = next((mixer for mixer in mixers if not isinstance(mixer, Attending)), None)
    if mixer is None:
        return {}
    if isinstance(mixer, ShortConv):
        return {"shortconv.l_cache": mixer.kernel}
    pairs = decoder.ropes[0].dims // 2
    return {
        "attention.recurrent_layers": [isinstance(mixer, DeltaNet) for mixer in mixers],
        "ssm.conv_kernel": mixer.kernel,
        "ssm.inner_size": mixer.o.columns,
        "ssm.state_size": mixer.key_dim,
        "ssm.time_step_rank": mixer.value_heads,
        "ssm.group_count": mixer.key_heads,
        # The pairs go to an image's three positions in turn. In a text those are the same.
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }
