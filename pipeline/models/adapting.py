"""Adapters on the original model, through PEFT."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipeline.errors import InputError
from pipeline.models.adapter_files import adapter_settings, adapter_tensors
from pipeline.sources.repository import local_files


def attach_adapters(model: Any, folders: Sequence[Path]) -> Any:
    """Wrap `model` with unmerged PEFT adapters named "0", "1" and so on. Fails unless every tensor is applied."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    for index, folder in enumerate(folders):
        local_files(folder, "adapter_model")
        name = str(index)
        config = PeftConfig.from_peft_type(**adapter_settings(folder))
        config.inference_mode = True
        config.task_type = "CAUSAL_LM"
        tensors = adapter_tensors(folder)
        remedy = "Use an adapter that was trained on this model."
        try:
            if index:
                model.add_adapter(name, config)
            else:
                model = get_peft_model(model, config, adapter_name=name)
            wanted = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            # One that was trained under transformers 4 has a pair for each expert, which PEFT fuses.
            fused = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[name], tensors, name)
            missing = sorted(set(wanted) - set(fused))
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
        targets = list(adapter_tensors(folder))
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
