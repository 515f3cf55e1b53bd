"""How a repository differs from a plain language model in floats: other towers, or weights in FP8 or MXFP4."""

import re
from typing import Any, Literal

from pipeline.errors import UnsupportedError

Json = dict[str, Any]
Published = Literal["FP8", "MXFP4"]

_NO_LANGUAGE_MODEL = re.compile(r"Classification|QuestionAnswering|MaskedLM|Reward|ForRetrieval")
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_HEAD = "lm_head."
_FP8_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")  # as ModelOpt names them
_PREFIX_ATTENTION = ("paligemma",)  # these attend to all of a prompt at once, which their text model alone does not


def require_language_model(config: Json) -> None:
    if config.get("is_encoder_decoder") or config.get("model_type") in _PREFIX_ATTENTION:
        raise UnsupportedError("config.json does not describe a decoder-only model.", "Choose a causal language model.")
    for name in config.get("architectures") or ():
        if _NO_LANGUAGE_MODEL.search(name):
            raise UnsupportedError(
                f"config.json: the model is a {name}, which does not generate text.", "Choose a causal language model."
            )


def has_towers(config: Json) -> bool:
    return isinstance(config.get("text_config"), dict)


def text_config(config: Json) -> Json:
    """The config of the language model alone."""
    if not has_towers(config):
        return config
    inherited = {key: config[key] for key in ("dtype", "torch_dtype") if key in config}
    text = {"model_type": f"{config.get('model_type')}_text"} | inherited | config["text_config"]
    # Where the two disagree, the weights decide: a head that differs from the embedding is kept.
    if "tie_word_embeddings" in config and not text.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    return text


def other_towers(config: Json) -> tuple[str, ...]:
    """Such as `vision`."""
    if not has_towers(config):
        return ()
    keys = (key for key, value in config.items() if key.endswith("_config") and isinstance(value, dict))
    return tuple(key.removesuffix("_config") for key in keys if key not in ("text_config", "quantization_config"))


def text_name(name: str) -> str | None:
    """The name that a tensor or module of a model with towers has in its language model. None if it has none."""
    if name.startswith(_HEAD):
        return name
    inner, found = _TEXT_PREFIX.subn("", name)
    if not found:
        return None
    return inner if inner.startswith(_HEAD) else f"model.{inner}"


def quantization(config: Json) -> Json:
    return config.get("quantization_config") or text_config(config).get("quantization_config") or {}


def published_format(config: Json) -> Published | None:
    """None for floats. Refuses weights that are quantized in any other way."""
    given = quantization(config)
    method = given.get("quant_algo") or given.get("quant_method")
    groups = [group.get("weights") or {} for group in (given.get("config_groups") or {}).values()]
    float8_groups = groups and all((group.get("type"), group.get("num_bits")) == ("float", 8) for group in groups)
    if method in ("fp8", "fbgemm_fp8", *_FP8_ALGORITHMS) or (method == "compressed-tensors" and float8_groups):
        return "FP8"
    if method == "mxfp4":
        return "MXFP4"
    if given or config.get("quantization"):
        raise UnsupportedError(
            f"The model is quantized already (its quantization_config says {method or 'so'})."
            if given
            else "The model is quantized already (config.json has MLX's `quantization`).",
            "Name the original model. Of quantized ones, only FP8 and MXFP4 are taken: they expand exactly.",
        )
    return None
