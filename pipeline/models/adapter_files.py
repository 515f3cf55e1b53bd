"""The files of a PEFT adapter, under the names that PEFT gives it on the language model that we build.

An adapter that was trained on a model with several towers names that model's modules. What it changes in the other
towers has no effect on text, and is left out with them.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.errors import InputError
from pipeline.files import read_object
from pipeline.models.adapter_config import known_settings
from pipeline.models.published import text_name
from pipeline.sources.repository import ADAPTER_CONFIG
from pipeline.sources.tensor_files import Listing, list_tensors, read_tensors

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
PREFIX = "base_model.model."
# A state dict that did not go through `save_pretrained` has the adapter's own name in each key, usually `default`.
_RESPELLINGS = (
    (re.compile(r"(\.lora_[AB])\.[^.]+(\.(weight|bias))$"), r"\1\2"),
    (re.compile(r"(\.lora_(embedding_[AB]|magnitude_vector))\..+$"), r"\1"),
    (re.compile(r"\.modules_to_save(\.[^.]+)?(\.(weight|bias))$"), r"\2"),
    (re.compile(r"^(?=(layers|embed_tokens)\.)"), "model."),  # trained on the model without its head
)
# The tensors of the embedding and the head that have a row, or a column, for each token.
_TABLE = re.compile(r"(?:.+\.)?(?:embed_tokens|wte|lm_head)\.(?:.*(lora_embedding_A)|(?!lora_A\.)(?:.+\.)?weight)")


def adapter_tensors(folder: Path) -> "dict[str, Tensor]":
    tensors = respelled(dict(read_tensors(folder, "adapter_model")), str(folder))
    return {PREFIX + name: tensor for name, tensor in tensors.items()}


def adapter_listing(folder: Path) -> Listing:
    return respelled(list_tensors(folder, "adapter_model"), str(folder))


def adapter_settings(folder: Path) -> dict[str, Any]:
    settings = known_settings(read_object(folder / ADAPTER_CONFIG))
    if not _has_towers(list_tensors(folder, "adapter_model")):
        return settings
    modules = {name.partition(".lora_")[0] for name in adapter_listing(folder) if ".lora_" in name}
    # The tensors show what was targeted. The patterns that chose it may name the other model's modules.
    settings |= dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    for key in ("rank_pattern", "alpha_pattern"):
        settings[key] = {text_name(name) or name: value for name, value in (settings.get(key) or {}).items()}
    return settings | {"target_modules": sorted(modules)}


def respelled(stored: Mapping[str, T], source: str) -> dict[str, T]:
    """By the names that PEFT saves, less `PREFIX`. The frozen copy of a module that was trained whole is left out."""
    towers = _has_towers(stored)
    found: dict[str, T] = {}
    spellings: dict[str, str] = {}
    # Some versions save a module that was trained whole under both of its names, and the longer is the sure one.
    for name in sorted(stored, key=len):
        own = text_name(name) if towers else name
        if own is None or ".original_module." in own:
            continue
        for pattern, replacement in _RESPELLINGS:
            own = pattern.sub(replacement, own)
        if spellings.setdefault(own, name) != name and ".lora_" in own:
            raise InputError(
                f"Adapter {source} holds several adapters: it has {spellings[own]} and {name}.",
                "Save each one with PEFT's `save_pretrained`.",
            )
        found[own] = stored[name]
    return found


def table_rows(listing: Listing) -> int | None:
    """The size of the vocabulary that the adapter was trained with, if a tensor shows it."""
    found = ((_TABLE.fullmatch(name), tensor.shape) for name, tensor in listing.items() if len(tensor.shape) == 2)
    return max((shape[1 if match[1] else 0] for match, shape in found if match), default=None)


def _has_towers(names: Collection[str]) -> bool:
    return any(".language_model." in f".{name}" or ".text_model." in name for name in names)
