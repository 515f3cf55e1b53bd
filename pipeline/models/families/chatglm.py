"""ChatGLM as its makers ship it. Versions 2 and 3 need no remote code: they are transformers' GLM under other names."""

from functools import partial

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.decoder import Model
from pipeline.models.families import glm
from pipeline.models.family import Family, Json, Tensors, Translation
from pipeline.models.opaque import describe_opaque

_FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "apply_residual_connection_post_layernorm": False,
    "add_bias_linear": False,
    "quantization_bit": 0,
    "pre_seq_len": None,
    # ChatGLM2 divides positions by this, and ChatGLM3 multiplies the base by it; config.json does not say which.
    "rope_ratio": 1,
}
_RENAMES = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.output_layer": "lm_head",
    "transformer.encoder.layers": "model.layers",
    "self_attention.dense": "self_attn.o_proj",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}
_QKV = "self_attention.query_key_value"


def describe(config: Json) -> Model:
    translated = translate(config)
    return glm.describe(translated.config) if translated else describe_opaque(config, "chatglm1")


def translate(config: Json) -> Translation | None:
    """None for the first ChatGLM, whose positions have two dimensions. transformers has nothing like it."""
    if "position_encoding_2d" in config:
        return None
    translated = _glm_config(config)
    return Translation(config=translated, tensors=partial(_glm_tensors, translated))


def _glm_config(config: Json) -> Json:
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise UnsupportedError(
                f"config.json: {key}={config[key]!r} is not supported for ChatGLM.", f"Only {key}={value!r} is."
            )
    if not config.get("multi_query_attention"):
        raise UnsupportedError("config.json: multi_query_attention=False is not supported for ChatGLM.")
    try:
        return {
            "model_type": "glm",
            "architectures": ["GlmForCausalLM"],
            "num_hidden_layers": config["num_layers"],
            "hidden_size": config["hidden_size"],
            "intermediate_size": config["ffn_hidden_size"],
            "num_attention_heads": config["num_attention_heads"],
            "num_key_value_heads": config["multi_query_group_num"],
            "head_dim": config["kv_channels"],
            "vocab_size": config["padded_vocab_size"],
            "max_position_embeddings": config["seq_length"],
            "rms_norm_eps": config["layernorm_epsilon"],
            "attention_bias": config.get("add_qkv_bias", False),
            "partial_rotary_factor": 0.5,
            "tie_word_embeddings": False,
            "eos_token_id": config.get("eos_token_id", 2),
            "pad_token_id": config.get("pad_token_id", 0),
            "dtype": config.get("torch_dtype", "float16"),
        }
    except KeyError as error:
        raise InputError(f"config.json lacks {error}.", "Use the config.json that ChatGLM ships with.") from error


def _glm_tensors(config: Json, tensors: Tensors) -> Tensors:
    """Rename the makers' tensors and split the fused projection. `config` is the translated one."""
    counts = ("num_attention_heads", "num_key_value_heads", "num_key_value_heads")
    rows = [config["head_dim"] * config[count] for count in counts]
    for name, tensor in tensors:
        if name.endswith("inv_freq"):
            continue
        for old, new in _RENAMES.items():
            name = name.replace(old, new)
        if _QKV in name:
            for letter, part in zip("qkv", tensor.split(rows), strict=True):
                yield name.replace(_QKV, f"self_attn.{letter}_proj"), part.clone()
        else:
            yield name, tensor


FAMILY = Family(describe, translate)
