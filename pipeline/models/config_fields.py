"""Values in config.json that no model can have, and fields that concern only training."""

import math
import re
from typing import Any

from pipeline.errors import InputError

Json = dict[str, Any]

_WIDEST = 1 << 20
# The largest believable value of each size. They lie far above any published model's.
_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers"), 4096),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_key_value_heads", "head_dim", "kv_channels"), 4096),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 4096),
    **dict.fromkeys(("hidden_size", "n_embd", "intermediate_size", "n_inner", "moe_intermediate_size"), _WIDEST),
    **dict.fromkeys(("vocab_size", "padded_vocab_size"), 1 << 24),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "original_max_position_embeddings"), 1 << 31),
    "sliding_window": 1 << 31,
}
_NEVER_NULL = ("num_hidden_layers", "n_layer", "num_attention_heads", "n_head", "hidden_size", "n_embd", "vocab_size")
_POSITIVE = re.compile(r"rope_theta|factor|\w*norm_eps(ilon)?")
_SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")
_QUOTED_VALUE = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?|true|false", re.I)
_TEXTS = re.compile(r"version|name|path|hash|type|revision|label")
_MEND = "Mend it; the base model's config.json has the right value."
# How the model was run in training. Some of these ask for libraries, or for outputs, that inference has no use for.
_OF_TRAINING = re.compile(
    r"_?(attn|experts)_implementation\w*|_?flash_attn\w*|use_flash_attention\w*|use_cache|gradient_checkpointing"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|torchscript|pretraining_tp"
    r"|id2label|label2id|num_labels|problem_type"
)


def check_values(config: Json) -> None:
    """Of a language model's own config."""
    for key, value in config.items():
        if key in ("rope_parameters", "rope_scaling") and value:
            _check_rope(key, value)
        elif wanted := _wanted(key, value):
            raise InputError(f"config.json: {key} is {_shown(value)}, but should be {wanted}.", _MEND)
    layers = config.get("num_hidden_layers")
    types = config.get("layer_types")
    if types and layers and len(types) != layers:
        raise InputError(
            f"config.json: layer_types lists {len(types)} layers, and num_hidden_layers is {layers}.",
            "List the type of each layer that the model has now.",
        )
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads")
    if heads and kv_heads and heads % kv_heads:
        raise InputError(
            f"config.json: num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}.", _MEND
        )


def for_inference(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if not _OF_TRAINING.fullmatch(key)}
    return kept | ({"pad_token_id": None} if has_stray_pad_id(config) else {})


def has_stray_pad_id(config: Json) -> bool:
    """Only training reads it, to keep that row of the embedding at zero."""
    pad = config.get("pad_token_id")
    return pad is not None and not (type(pad) is int and pad < config.get("vocab_size", math.inf))


def _wanted(key: str, value: Any) -> str | None:
    """What the field takes, if it does not take this."""
    if value is None:
        return "a whole number" if key in _NEVER_NULL else None
    if key in _SIZES:
        least = 0 if "expert" in key or key == "sliding_window" else 1
        fits = type(value) is int and least <= value <= _SIZES[key]
        for_each_layer = isinstance(value, list) and key not in _NEVER_NULL  # its family reads that, or refuses it
        return None if fits or for_each_layer else f"a whole number from {least} to {_SIZES[key]}"
    if _POSITIVE.fullmatch(key):
        return None if type(value) in (int, float) and 0 < value < math.inf else "a number above 0"
    if key in _SWITCHES:
        return None if isinstance(value, bool) else "true or false"
    if key == "layer_types":
        return None if isinstance(value, list) and all(isinstance(one, str) for one in value) else "a list of names"
    quoted = isinstance(value, str) and _QUOTED_VALUE.fullmatch(value) and not _TEXTS.search(key)
    return "without quotes" if quoted else None


def _check_rope(key: str, given: Any) -> None:
    if not isinstance(given, dict):
        raise InputError(f"config.json: {key} is {_shown(given)}, but should be an object, or null.", _MEND)
    for name, value in given.items():
        if isinstance(value, dict) and name.endswith("attention"):
            _check_rope(f"{key}.{name}", value)
        elif wanted := _wanted(name, value):
            raise InputError(f"config.json: {key}.{name} is {_shown(value)}, but should be {wanted}.", _MEND)


def _shown(value: Any) -> str:
    if isinstance(value, dict) and "__float__" in value:
        return str(value["__float__"])
    return "null" if value is None else repr(value)[:60]
