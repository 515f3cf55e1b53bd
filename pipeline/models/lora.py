"""LoRA adapters as plain matrices, for engines that apply them at run time."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.adapter_config import check_adapter_config
from pipeline.models.adapter_files import adapter_settings, adapter_tensors
from pipeline.models.decoder import Model
from pipeline.models.pieces import Stack

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class Delta:
    """Adds `x @ a.T @ b.T` to a layer's output, where x is its input before `Linear.pre_scale` and any rounding."""

    a: np.ndarray  # float32 [rank, in]
    b: np.ndarray  # float32 [out, rank], with alpha / rank multiplied in


@dataclass(frozen=True)
class Adapter:
    deltas: dict[str, Delta]  # by module name

    def delta(self, projections: Stack) -> Delta | None:
        """The update of a stack, cut or joined as in `Checkpoint.linear`. None if there is none."""
        height = projections.shape[0]
        a_parts: list[np.ndarray] = []
        b_parts: list[np.ndarray] = []
        top = 0
        for part in projections.parts:
            if found := self.deltas.get(part.module):
                a_parts.append(found.a)
                b_parts.append(np.pad(found.b[part.span], ((top, height - top - part.rows), (0, 0))))
            top += part.rows
        return Delta(np.concatenate(a_parts), np.concatenate(b_parts, axis=1)) if a_parts else None


def read_adapter(folder: Path, model: Model, folds: Path | None = None) -> Adapter:
    """Read a PEFT folder, using every tensor or failing.

    `folds` is the checkpoint's record of the smoothing that went into its norms. Such a layer sees its input
    multiplied by the fold, so the adapter's columns are divided by it.
    """
    config = adapter_settings(folder)
    check_adapter_config(config, "runtime", str(folder))
    scales = load_file(folds) if folds and folds.exists() else {}
    halves: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in adapter_tensors(folder).items():
        if not (match := _TENSOR.fullmatch(name)):
            raise UnsupportedError(f"Adapter {folder}: {name} cannot be applied at run time.", "Set lora.mode=merged.")
        halves.setdefault(match[1], {})[match[2]] = tensor.float().numpy()
    if not halves:
        raise InputError(f"Adapter {folder} holds no tensors.", "Save it again with PEFT.")
    linears = (linear for block in model.blocks for linear in block.dense_modules)
    shapes = {linear.module: (linear.rows, linear.columns) for linear in linears}
    if not shapes:
        raise UnsupportedError(f"Run-time LoRA needs a described family, not {model.family}.", "Set lora.mode=merged.")
    deltas = {}
    for module, pair in sorted(halves.items()):
        rank = _pattern(config.get("rank_pattern"), module, config["r"])
        if len(pair) != 2 or len(pair["A"]) != rank or pair["B"].shape[1] != rank:
            raise InputError(f"Adapter {folder}: {module} lacks a pair of rank {rank}.", "Save it again with PEFT.")
        _check_fit(folder, module, (len(pair["B"]), pair["A"].shape[1]), shapes)
        alpha = _pattern(config.get("alpha_pattern"), module, config["lora_alpha"])
        gain = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        deltas[module] = Delta(pair["A"] / scales.get(module, np.float32(1)), pair["B"] * np.float32(gain))
    return Adapter(deltas)


def _pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """PEFT's rule: the first pattern that matches whole trailing parts of the module's name."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)


def _check_fit(folder: Path, module: str, shape: tuple[int, int], shapes: dict[str, tuple[int, int]]) -> None:
    if module not in shapes:
        raise UnsupportedError(
            f"Adapter {folder} changes {module}, which is no linear layer of this model's decoder.",
            "Check that it was trained on this model. For the embedding, the head or experts, set lora.mode=merged.",
        )
    if shape != shapes[module]:
        raise InputError(
            f"Adapter {folder}: {module} is {shape}, but the model's is {shapes[module]}.",
            "Use an adapter that was trained on this model.",
        )
