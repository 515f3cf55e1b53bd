"""The files of a PEFT adapter, under the names of the language model that we build.

An adapter that was trained on a model with several towers names that model's modules. What it changes in the other
towers has no effect on text, and is left out with them.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.files import read_json
from pipeline.models.published import text_name

if TYPE_CHECKING:
    from torch import Tensor

PREFIX = "base_model.model."


def adapter_tensors(folder: Path) -> "dict[str, Tensor]":
    tensors = _stored(folder)
    if not _has_towers(tensors):
        return tensors
    return {PREFIX + own: tensor for name, tensor in tensors.items() if (own := text_name(name.removeprefix(PREFIX)))}


def adapter_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "adapter_config.json")
    if not _has_towers(_stored(folder)):
        return settings
    modules = {name.removeprefix(PREFIX).partition(".lora_")[0] for name in adapter_tensors(folder) if ".lora_" in name}
    # The tensors show what was targeted. The patterns that chose it may name the other model's modules.
    settings |= dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    for key in ("rank_pattern", "alpha_pattern"):
        settings[key] = {text_name(name) or name: value for name, value in (settings.get(key) or {}).items()}
    return settings | {"target_modules": sorted(modules)}


def _stored(folder: Path) -> "dict[str, Tensor]":
    from pipeline.models.tensor_files import read_tensors  # imports torch

    return dict(read_tensors(folder, "adapter_model"))


def _has_towers(tensors: "dict[str, Tensor]") -> bool:
    return any(".language_model." in name or ".text_model." in name for name in tensors)
