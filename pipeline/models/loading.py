"""The original model under transformers."""

import pickle
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.config_fields import for_inference
from pipeline.models.expanding import expand_fp8, expand_mxfp4
from pipeline.models.family import Tensors, translation
from pipeline.models.published import published_format, quantization
from pipeline.models.stored import MISMATCH, UNUSED, as_stored
from pipeline.sources.configs import local_config
from pipeline.sources.repository import ADAPTER_CONFIG, is_usual, local_weight_files
from pipeline.sources.tensor_files import Listing, list_tensors, read_tensors, unreadable

# Buffers that older versions saved, and the heads that predict further tokens for speculative decoding.
_LEFTOVERS = re.compile(r"inv_freq$|\.(attn|attention)\.(bias|masked_bias)$|\.(cos|sin)_cached$|(^|\.)mtp[._]")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LAYER = re.compile(r".*?\.\d+\.")


def built_in_config(config: dict[str, Any]) -> Any:
    """A transformers config object for config.json, with nothing that points at remote code or a quantizer."""
    fields = {
        key: value for key, value in for_inference(config).items() if key not in ("auto_map", "quantization_config")
    }
    if fields.get("attn_logit_softcapping"):
        fields["attn_implementation"] = "eager"  # the default attention of transformers 5.17 leaves the cap out
    try:
        return AutoConfig.for_model(fields.pop("model_type"), **fields)
    except Exception as error:  # its validators raise classes of their own
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers refuses config.json: {cause}", "Compare it with the base model's.") from error


def load_model(folder: Path, dtype: str, device: str = "cpu", *, trust_remote_code: bool = False) -> Any:
    """Load in evaluation mode, with the model's own generation defaults removed. `auto` keeps each tensor's type.

    A class that transformers has always wins over remote code, which tends to be broken on later versions.
    """
    stored = list_tensors(folder)
    config = as_stored(local_config(folder), stored)
    options: dict[str, Any] = {
        "dtype": dtype,
        "device_map": device if device != "cpu" else None,
        "output_loading_info": True,
    }
    options["generation_config"] = GenerationConfig()
    built_in = config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    try:
        if translation(config) or published_format(config) or (built_in and not _is_plain(folder, stored)):
            model, report = _load_converted(folder, config, options)
        elif built_in:
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, config=built_in_config(config), trust_remote_code=False, weights_only=True, **options
            )
        elif trust_remote_code:
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, trust_remote_code=True, weights_only=True, **options
            )
        else:
            raise no_class(config)
    except (SafetensorError, pickle.UnpicklingError) as error:
        raise unreadable(folder, error) from error
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise other_shapes(folder) from error
    unused_tensors(folder, model, report["missing_keys"], report["unexpected_keys"])
    if dtype == "auto" and not published_format(config):
        restore_types(model, read_tensors(folder))
    return settled(model)


def settled(model: Any) -> Any:
    """What is left to do once the ends have their weights."""
    # A checkpoint may say that its embeddings are tied and yet hold two matrices; transformers then keeps both.
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    model.config.tie_word_embeddings = head is not None and head.weight is embedding.weight
    model.generation_config = GenerationConfig()
    return model.eval().requires_grad_(False)


def empty_model(config: Any, dtype: torch.dtype, *, trust_remote_code: bool = False) -> Any:
    """Its parameters have shapes and no memory. Buffers that are computed, such as RoPE's, are real."""
    with init_empty_weights(include_buffers=False), no_init_weights():
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def no_class(config: dict[str, Any]) -> UnsupportedError:
    return UnsupportedError(
        f"transformers has no class for model_type={config.get('model_type')!r}.",
        "If you trust the model's own code, set model.trust_remote_code=true and pin model.revision.",
    )


def other_shapes(folder: Path) -> InputError:
    return InputError(f"The weights in {folder} have other shapes than config.json says.", MISMATCH)


def _is_plain(folder: Path, stored: Listing) -> bool:
    """Whether transformers can be left alone with the folder."""
    renamed = any(name != tensor.name for name, tensor in stored.items())
    return is_usual(local_weight_files(folder)) and not renamed and not (folder / ADAPTER_CONFIG).exists()


def restore_types(model: Any, stored: Tensors) -> None:
    """Mixed precision leaves some tensors, such as norms, in a type of their own. transformers casts them."""
    own = model.state_dict(keep_vars=True)
    for name, tensor in stored:
        if name in own and tensor.dtype in _FLOATS and own[name].dtype not in (tensor.dtype, torch.float32):
            own[name].data = tensor.to(own[name].device)


def _load_converted(folder: Path, config: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """A model whose tensors must be renamed or expanded before transformers sees them."""
    known = translated_config(config)
    tensors = expanded(config, translated_tensors(config, read_tensors(folder)))
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(known)].from_pretrained(
        None, config=known, state_dict=tensors, **options | {"dtype": compute_type(options["dtype"], config, known)}
    )


def translated_config(config: dict[str, Any]) -> Any:
    translated = translation(config)
    return built_in_config(translated.config if translated else config)


def translated_tensors(config: dict[str, Any], tensors: Tensors) -> dict[str, torch.Tensor]:
    translated = translation(config)
    return dict(translated.tensors(tensors) if translated else tensors)


def expanded(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if published_format(config) == "FP8":
        return dict(expand_fp8(tensors, quantization(config)))
    return dict(expand_mxfp4(tensors)) if published_format(config) == "MXFP4" else tensors


def compute_type(dtype: str, config: dict[str, Any], known: Any) -> torch.dtype:
    """`known` is transformers' object for `config`. `auto` is the type that holds the weights exactly."""
    if dtype != "auto":
        return getattr(torch, dtype)
    return torch.float32 if published_format(config) == "FP8" else known.dtype or torch.float32


def unused_tensors(folder: Path, model: Any, missing: Collection[str], unexpected: Collection[str]) -> list[str]:
    """Refuses an unexpected tensor that lies in one of the model's own modules: it would change what that computes."""
    if missing:
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors, such as {min(missing)}.", MISMATCH)
    names = sorted(name for name in unexpected if not _LEFTOVERS.search(name))
    modules = {
        name for name, module in model.named_modules() if next(module.parameters(recurse=False), None) is not None
    }
    layers = {match[0] for name in modules if (match := _LAYER.match(name))}
    for name in names:
        layer = _LAYER.match(name)
        if name.rpartition(".")[0] in modules or (layer and layer[0] in layers):
            raise InputError(f"{folder} has the tensor {name}, for which config.json gives the model no use.", UNUSED)
    return names


def end_modules(model: Any) -> tuple[str, str]:
    """The names of the embedding and of the output head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def stored_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that are saved for this module itself, and not for its children."""
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    return {key: tensor for key, tensor in own.items() if key not in module._non_persistent_buffers_set}
