"""The original model under transformers, with PEFT for its adapters."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipeline.errors import InputError, UnsupportedError
from pipeline.files import read_json
from pipeline.models.family import translation
from pipeline.models.tensor_files import read_tensors, unreadable
from pipeline.sources.repository import local_files, local_weight_files


def built_in_config(config: dict[str, Any]) -> Any:
    """A transformers config object for config.json, with nothing that points at remote code or a quantizer."""
    fields = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
    if fields.get("attn_logit_softcapping"):
        fields["attn_implementation"] = "eager"  # the default attention of transformers 5.17 leaves the cap out
    return AutoConfig.for_model(fields.pop("model_type"), **fields)


def load_model(folder: Path, dtype: str, device: str = "cpu", *, trust_remote_code: bool = False) -> Any:
    """Load in evaluation mode, with the model's own generation defaults removed. `dtype` may be `auto`.

    A class that transformers has always wins over remote code, which tends to be broken on later versions.
    """
    config = read_json(folder / "config.json")
    local_weight_files(folder)
    options = {"dtype": dtype, "device_map": device if device != "cpu" else None, "output_loading_info": True}
    try:
        if translated := translation(config):
            known = built_in_config(translated.config)
            cast = known.dtype if dtype == "auto" else getattr(torch, dtype)
            tensors = {name: tensor.to(cast) for name, tensor in translated.tensors(read_tensors(folder))}
            model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(known)].from_pretrained(
                None, config=known, state_dict=tensors, **options
            )
        elif config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, config=built_in_config(config), trust_remote_code=False, weights_only=True, **options
            )
        elif trust_remote_code:
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, trust_remote_code=True, weights_only=True, **options
            )
        else:
            raise UnsupportedError(
                f"transformers has no class for model_type={config.get('model_type')!r}.",
                "If you trust the model's own code, set model.trust_remote_code=true and pin model.revision.",
            )
    except (SafetensorError, pickle.UnpicklingError) as error:
        raise unreadable(folder, error) from error
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise InputError(f"The weights in {folder} have other shapes than config.json says.", _MISMATCH) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.", _MISMATCH)
    # A checkpoint may say that its embeddings are tied and yet hold two matrices; transformers then keeps both.
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    model.config.tie_word_embeddings = head is not None and head.weight is embedding.weight
    model.generation_config = GenerationConfig()
    return model.eval().requires_grad_(False)


_MISMATCH = "Check that config.json and the weights belong to the same model."


def attach_adapters(model: Any, folders: Sequence[Path]) -> Any:
    """Wrap `model` with unmerged PEFT adapters named "0", "1" and so on. Fails unless every tensor is applied."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    for index, folder in enumerate(folders):
        local_files(folder, "adapter_model")
        name = str(index)
        config = PeftConfig.from_pretrained(str(folder))
        config.inference_mode = True
        config.task_type = "CAUSAL_LM"
        tensors = dict(read_tensors(folder, "adapter_model"))
        remedy = "Use an adapter that was trained on this model."
        try:
            if index:
                model.add_adapter(name, config)
            else:
                model = get_peft_model(model, config, adapter_name=name)
            wanted = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            missing = sorted(set(wanted) - set(tensors))
            unused = set_peft_model_state_dict(model, tensors, adapter_name=name).unexpected_keys
        except (ValueError, RuntimeError) as error:
            raise InputError(f"Adapter {folder} does not fit the model: {str(error)[:300]}", remedy) from error
        if missing or unused:
            problem = f"lacks {missing[0]}" if missing else f"has {unused[0]}, which the model has no place for"
            raise InputError(f"Adapter {folder} {problem}.", remedy)
    return model.eval().requires_grad_(False)


def merge_adapters(model: Any, folders: Sequence[Path]) -> Any:
    """Add each adapter into the weights, in order."""
    for folder in folders:
        targets = [name for name, _ in read_tensors(folder, "adapter_model")]
        head = model.get_output_embeddings()
        embedding = model.get_input_embeddings()
        ends = [name for name, module in model.named_modules() if module in (head, embedding)]
        if model.config.tie_word_embeddings and any(f".{end}." in name for end in ends for name in targets):
            # Unmerged PEFT changes only the end that is targeted; merging into a shared matrix would change both.
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
            model.config.tie_word_embeddings = False
        model = attach_adapters(model, [folder]).merge_and_unload()
        vars(model).pop("peft_config", None)
    return model


def end_modules(model: Any) -> tuple[str, str]:
    """The names of the embedding and of the output head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]
