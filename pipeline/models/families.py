"""The known model families, each described once from its `config.json`, without importing transformers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.architecture import Activation, Architecture, Sizes
from pipeline.models.chatglm import as_glm_config
from pipeline.models.rope import describe_rope

Json = dict[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "inner_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_sequence_length", "seq_length"),
}


def _layer(prefix: str, **modules: str) -> dict[str, str]:
    return {role: f"{prefix}.{{}}.{name}" for role, name in modules.items()}


_TRUNK = {"embed": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"} | _layer(
    "model.layers",
    attn_norm="input_layernorm",
    o="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    down="mlp.down_proj",
)
_Q_K_V = _layer("model.layers", q="self_attn.q_proj", k="self_attn.k_proj", v="self_attn.v_proj")
_GATE_UP = _layer("model.layers", gate_up="mlp.gate_up_proj")
_LLAMA = _TRUNK | _Q_K_V | _layer("model.layers", gate="mlp.gate_proj", up="mlp.up_proj")
_GPT2 = {
    "embed": "transformer.wte",
    "positions": "transformer.wpe",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
} | _layer(
    "transformer.h",
    attn_norm="ln_1",
    qkv="attn.c_attn",
    o="attn.c_proj",
    mlp_norm="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
)


def _no_window(config: Json, layer: int) -> int | None:
    return None


def _every_layer(config: Json, layer: int) -> int | None:
    return config.get("sliding_window")


def _qwen_window(config: Json, layer: int) -> int | None:
    kinds = config.get("layer_types")
    slides = kinds[layer] == "sliding_attention" if kinds else layer >= config["max_window_layers"]
    return config["sliding_window"] if slides and config.get("use_sliding_window") else None


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    names: dict[str, str]
    defaults: Json  # what transformers assumes for a field that config.json lacks
    window: Callable[[Json, int], int | None] = _no_window
    interleaved_rope: bool = False
    partial_rope: bool = False
    fixed: Json = field(default_factory=dict)  # fields that change the arithmetic, and the one value that is built


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_BY_MODEL_TYPE = {
    "llama": Family(name="llama", names=_LLAMA, defaults={"max_position_embeddings": 2048}),
    "mistral": Family(
        name="mistral",
        names=_LLAMA,
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        window=_every_layer,
        fixed={"layer_types": None},
    ),
    "qwen2": Family(name="qwen2", names=_LLAMA, defaults=_QWEN, window=_qwen_window),
    "qwen3": Family(
        name="qwen3",
        names=_LLAMA | _layer("model.layers", q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
        defaults=_QWEN | {"head_dim": 128},
        window=_qwen_window,
    ),
    "phi3": Family(
        name="phi3",
        names=_TRUNK | _GATE_UP | _layer("model.layers", qkv="self_attn.qkv_proj"),
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        window=_every_layer,
        partial_rope=True,
    ),
    "gpt2": Family(
        name="gpt2",
        names=_GPT2,
        defaults={"max_position_embeddings": 1024, "tie_word_embeddings": True, "activation_function": "gelu_new"},
        fixed={"add_cross_attention": False},
    ),
    "glm": Family(
        name="chatglm",
        names=_TRUNK | _Q_K_V | _GATE_UP,
        defaults={
            "num_key_value_heads": 2,
            "head_dim": 128,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1.5625e-07,
            "partial_rotary_factor": 0.5,
        },
        interleaved_rope=True,
        partial_rope=True,
    ),
}
FAMILIES = tuple(family.name for family in _BY_MODEL_TYPE.values())


def describe(config: Json) -> Sizes:
    """An `Architecture` for a known family; else only the `Sizes`, with the `model_type` as the family.

    The first ChatGLM, which transformers lacks, comes back as the family `chatglm1`.
    """
    if config.get("is_encoder_decoder") or not isinstance(config.get("model_type"), str):
        raise UnsupportedError("config.json does not describe a decoder-only model.", "Choose a causal language model.")
    if config["model_type"] == "chatglm":
        config = config | {"model_type": "chatglm1"} if "position_encoding_2d" in config else as_glm_config(config)
    family = _BY_MODEL_TYPE.get(config["model_type"])
    respelled = {key: config[old] for key, olds in _SPELLINGS.items() for old in olds if config.get(old)}
    config = (family.defaults if family else {}) | respelled | config
    try:
        return _architecture(config, family) if family else Sizes(family=config["model_type"], **_sizes(config))
    except KeyError as error:
        raise InputError(f"config.json lacks {error}.", "Check that it is the config of a language model.") from error


def architecture(config: Json) -> Architecture:
    """As `describe`, for callers that need a known family."""
    found = describe(config)
    if not isinstance(found, Architecture):
        raise UnsupportedError(f"The {found.family} family is not described.", f"Known: {', '.join(FAMILIES)}.")
    return found


def _sizes(config: Json) -> Json:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    return {
        "layers": config["num_hidden_layers"],
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or hidden // heads,
        "ffn": config.get("intermediate_size") or 4 * hidden,
        "vocab": config["vocab_size"],
        "max_positions": config.get("max_position_embeddings") or 2048,
        "tied": bool(config.get("tie_word_embeddings")),
    }


def _architecture(config: Json, family: Family) -> Architecture:
    for key, value in (family.fixed | {"is_causal": True, "per_layer_config": None}).items():
        if config.get(key, value) not in (value, None):
            raise UnsupportedError(f"config.json: {key}={config[key]!r} is not supported for {family.name} models.")
    learned = "positions" in family.names
    key = "activation_function" if learned else "hidden_act"
    if (activation := config.get(key, "silu")) not in _ACTIVATIONS:
        raise UnsupportedError(
            f"config.json: {key}={activation!r} is not supported.", f"Supported: {', '.join(_ACTIVATIONS)}."
        )
    sizes = _sizes(config)
    layers, scale, rope = range(sizes["layers"]), sizes["head_dim"] ** -0.5, None
    if learned:
        scale = scale if config.get("scale_attn_weights", True) else 1.0
    else:
        rope = describe_rope(
            config, sizes["head_dim"], interleaved=family.interleaved_rope, partial=family.partial_rope
        )
        if rope.kind in ("linear", "yarn"):
            stretched = rope.parameters["factor"] * rope.parameters["original_max_position_embeddings"]
            sizes["max_positions"] = max(sizes["max_positions"], int(stretched))
    by_depth = learned and config.get("scale_attn_by_inverse_layer_idx")
    return Architecture(
        family=family.name,
        **sizes,
        gated=not learned,
        windows=tuple(family.window(config, layer) for layer in layers),
        norm="layer" if learned else "rms",
        eps=config.get("layer_norm_epsilon", 1e-5) if learned else config.get("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[activation],
        rope=rope,
        attention_scales=tuple(scale / (layer + 1 if by_depth else 1) for layer in layers),
        names=family.names,
    )
