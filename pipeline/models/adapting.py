"""Adapters on the original model or on a part of it, through PEFT."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch

from pipeline.errors import InputError
from pipeline.models.adapter_files import adapter_listing, adapter_settings, adapter_tensors, table_rows
from pipeline.models.adapter_fit import OTHER_MODEL
from pipeline.sources.repository import local_files

_TARGETING = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
_OF_THE_ENDS = {"trainable_token_indices": None, "ensure_weight_tying": False}


@dataclass(frozen=True)
class AdapterPart:
    """An adapter: whole, or what it has for one block or for the ends."""

    folder: Path
    settings: dict[str, Any]
    targets: dict[str, Any]  # these replace the settings of their names
    tensors: dict[str, torch.Tensor]
    rows: int | None  # of the vocabulary that it was trained with, if it shows that

    @classmethod
    def read(cls, folder: Path, whole: Any) -> Self:
        """`whole` is the model with all its blocks, which need no weights.

        PEFT takes a target that names no module for an expert of transformers 4. In a part, it would be wrong in that.
        """
        from peft import PeftConfig
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        local_files(folder, "adapter_model")
        settings = adapter_settings(folder)
        with _fitting(folder):
            config = PeftConfig.from_peft_type(**deepcopy(settings))
            convert_peft_config_for_transformers(config, model=whole, conversions=None)
        targets = {key: getattr(config, key) for key in _TARGETING}
        return cls(folder, settings, targets, adapter_tensors(folder), table_rows(adapter_listing(folder)))

    def split(self, place: Callable[[str], int | None]) -> Callable[[int | None], Self]:
        """`place` tells the block of a tensor, and None for the ends. The result gives the part for each."""
        tensors: dict[int | None, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            tensors[place(name)][name] = tensor
        ends = replace(self, tensors=tensors[None])
        block = replace(self, settings=self.settings | _OF_THE_ENDS, rows=None)
        return lambda index: ends if index is None else replace(block, tensors=tensors[index])


def attach_adapters(model: Any, folders: Sequence[Path]) -> Any:
    return attach_parts(model, [AdapterPart.read(folder, model) for folder in folders])


def attach_parts(model: Any, adapters: Sequence[AdapterPart]) -> Any:
    """Wrap `model` with unmerged PEFT adapters named "0", "1" and so on. Fails unless every tensor is applied.

    Its modules are replaced in place, so `model` itself has the adapters too.
    """
    for index, adapter in enumerate(adapters):
        model = _attach(model, str(index), adapter)
    return model.eval().requires_grad_(False)


def merge_parts(model: Any, adapters: Sequence[AdapterPart]) -> Any:
    """Add each adapter into the weights, in order and in place."""
    for adapter in adapters:
        adapted = attach_parts(model, [adapter])
        head, embedding = _ends(adapted)
        if head and any(next(end.children(), None) for end in (head, embedding)):
            # Unmerged PEFT changes only the end that it wraps; merging into a shared matrix would change both.
            for module in (module for module in head.modules() if _shares_weight(module, embedding)):
                module.weight = torch.nn.Parameter(module.weight.clone(), requires_grad=False)
        tied = model.config.tie_word_embeddings
        model = adapted.merge_and_unload()
        vars(model).pop("peft_config", None)
        if head:
            _tie_if_equal(model, tied=tied)
    return model


def choose_adapter(model: Any, adapter: int | None) -> None:
    """By its uid, in a model or a part that `attach_parts` has changed. -1 switches all off."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for module in model.modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            if adapter != -1:
                module.set_adapter(str(adapter))
            module.enable_adapters(adapter != -1)
    model.requires_grad_(False)


def _attach(model: Any, name: str, adapter: AdapterPart) -> Any:
    from peft import get_peft_model_state_dict, set_peft_model_state_dict
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    folder = adapter.folder
    tensors = adapter.tensors
    added = _resize(model, adapter.rows)
    with _fitting(folder):
        with torch.random.fork_rng():
            torch.manual_seed(0)  # PiSSA's fast split of the base weights is random
            model = _inject(model, name, adapter)
        wanted = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        # One that was trained under transformers 4 has a pair for each expert, which PEFT fuses.
        fused = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[name], dict(tensors), name)
        missing = sorted(set(wanted) - set(fused))
        unused = [] if missing else set_peft_model_state_dict(model, dict(tensors), adapter_name=name).unexpected_keys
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
    return model


@contextmanager
def _fitting(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError) as error:
        raise InputError(f"Adapter {folder} does not fit the model: {str(error)[:300]}", OTHER_MODEL) from error


def _inject(model: Any, name: str, adapter: AdapterPart) -> Any:
    """A part may have none of the adapter's targets, and yet modules that were trained whole."""
    from peft import NoMatchingPeftModuleError, PeftConfig, PeftModel, get_peft_model
    from peft.utils.constants import DUMMY_TARGET_MODULES

    def inject(**changes: Any) -> Any:
        config = PeftConfig.from_peft_type(**deepcopy(adapter.settings))
        vars(config).update(deepcopy(adapter.targets) | changes, inference_mode=True, task_type="CAUSAL_LM")
        if not isinstance(model, PeftModel):
            return get_peft_model(model, config, adapter_name=name)
        model.add_adapter(name, config)
        return model

    with patch("peft.utils.transformers_weight_conversion.convert_peft_config_for_transformers"):  # `read` has done it
        try:
            return inject()
        except NoMatchingPeftModuleError:
            return inject(target_modules=DUMMY_TARGET_MODULES, target_parameters=None)


def _tie_if_equal(model: Any, *, tied: bool) -> None:
    head, embedding = _ends(model)
    model.config.tie_word_embeddings = tied and torch.equal(head.weight, embedding.weight)
    if model.config.tie_word_embeddings:
        head.weight = embedding.weight
    else:
        model.all_tied_weights_keys = {}


def _ends(model: Any) -> tuple[Any, Any]:
    return model.get_output_embeddings(), model.get_input_embeddings()


def _shares_weight(module: Any, other: Any) -> bool:
    own = module._parameters.get("weight")
    return any(own is weight for weight in other.parameters())


@torch.no_grad()
def _resize(model: Any, rows: int | None) -> range:
    """To the adapter's vocabulary. Returns the new ids, whose rows are NaN until the adapter fills them."""
    if rows is None or rows == (before := len(model.get_input_embeddings().weight)):
        return range(0)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for end in _ends(model):
        end.weight[before:] = torch.nan
    return range(before, rows)


@torch.no_grad()
def _has_rows(model: Any, ids: range) -> bool:
    head, embedding = _ends(model)
    return bool(head(embedding(torch.tensor([ids], device=model.device))).isfinite().all())
