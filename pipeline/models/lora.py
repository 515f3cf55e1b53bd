"""LoRA adapters as plain matrices, for engines that apply them at run time."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from pipeline.models.adapter_config import check_adapter_config
from pipeline.models.adapter_files import PREFIX, adapter_listing, adapter_settings, adapter_tensors
from pipeline.models.adapter_fit import by_pattern, runtime_ranks
from pipeline.models.decoder import Model
from pipeline.models.pieces import Stack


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
    tensors = adapter_tensors(folder)
    deltas = {}
    for module, rank in runtime_ranks(config, adapter_listing(folder), model, str(folder)).items():
        a, b = (tensors[f"{PREFIX}{module}.lora_{half}.weight"].float().numpy() for half in "AB")
        alpha = by_pattern(config.get("alpha_pattern"), module, config["lora_alpha"])
        gain = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        deltas[module] = Delta(a / scales.get(module, np.float32(1)), b * np.float32(gain))
    return Adapter(deltas)
