"""Adapters on the original model, through PEFT."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipeline.errors import InputError
from pipeline.models.adapter_files import adapter_listing, adapter_settings, adapter_tensors, table_rows
from pipeline.models.adapter_fit import OTHER_MODEL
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
        added = _resize(model, table_rows(adapter_listing(folder)))
        try:
            with torch.random.fork_rng():
                torch.manual_seed(0)  # PiSSA's fast split of the base weights is random
                if index:
                    model.add_adapter(name, config)
                else:
                    model = get_peft_model(model, config, adapter_name=name)
            wanted = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            # One that was trained under transformers 4 has a pair for each expert, which PEFT fuses.
            fused = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[name], tensors, name)
            missing = sorted(set(wanted) - set(fused))
            unused = [] if missing else set_peft_model_state_dict(model, tensors, adapter_name=name).unexpected_keys
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(f"Adapter {folder} does not fit the model: {str(error)[:300]}", OTHER_MODEL) from error
        # A head that is tied to trained rows of the embedding saves them again.
        unused = [key for key in unused if not (model.config.tie_word_embeddings and ".token_adapter." in key)]
        if missing or unused:
            problem = f"lacks {missing[0]}" if missing else f"has {unused[0]}, which the model has no place for"
            raise InputError(f"Adapter {folder} {problem}.", OTHER_MODEL)
        if added and not _has_rows(model, added):
            raise InputError(
                f"Adapter {folder} was trained with {len(added)} more token(s), and does not hold all of their rows.",
                "Save it with `save_pretrained(save_embedding_layers=True)`.",
            )
    return model.eval().requires_grad_(False)


def merge_adapters(model: Any, folders: Sequence[Path]) -> Any:
    """Add each adapter into the weights, in order."""
    for folder in folders:
        adapted = attach_adapters(model, [folder])
        head, embedding = _ends(adapted)
        if any(next(end.children(), None) for end in (head, embedding)):
            # Unmerged PEFT changes only the end that it wraps; merging into a shared matrix would change both.
            for module in (module for module in head.modules() if _shares_weight(module, embedding)):
                module.weight = torch.nn.Parameter(module.weight.clone(), requires_grad=False)
        tied = model.config.tie_word_embeddings
        model = adapted.merge_and_unload()
        vars(model).pop("peft_config", None)
        head, embedding = _ends(model)
        model.config.tie_word_embeddings = tied and torch.equal(head.weight, embedding.weight)
        if model.config.tie_word_embeddings:
            head.weight = embedding.weight
        else:
            model.all_tied_weights_keys = {}
    return model


def _ends(model: Any) -> tuple[Any, Any]:
    return model.get_output_embeddings(), model.get_input_embeddings()


def _shares_weight(module: Any, other: Any) -> bool:
    own = module._parameters.get("weight")
    return any(own is weight for weight in other.parameters())


@torch.no_grad()
def _resize(model: Any, rows: int | None) -> range:
    """To the adapter's vocabulary. Returns the new ids, whose rows are NaN until the adapter fills them."""
    before = len(model.get_input_embeddings().weight)
    if rows in (None, before):
        return range(0)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for end in _ends(model):
        end.weight[before:] = torch.nan
    return range(before, rows or 0)


@torch.no_grad()
def _has_rows(model: Any, ids: range) -> bool:
    head, embedding = _ends(model)
    return bool(head(embedding(torch.tensor([ids], device=model.device))).isfinite().all())
