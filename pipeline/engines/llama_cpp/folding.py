"""Factors that llama.cpp's graphs have no place for, moved into the weights beside them. No integer changes.

Adapters must follow the weights, so the same `Folds` rewrite both, and an engine with adapters keeps them in a file.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.errors import ArtifactError
from pipeline.models.architecture import FUSED, NORM_BEFORE, Architecture
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.lora import Delta
from pipeline.models.weights import Linear

_FED_BY_ROWS_OF = {"o": "v", "down": "up"}


@dataclass(frozen=True)
class Folds:
    arch: Architecture
    # "<layer>.<source>": float32 factors on the output of a norm or of a linear role that is not fused.
    gains: dict[str, np.ndarray]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Folds":
        arch = checkpoint.arch
        gains: dict[str, np.ndarray] = {}
        for layer in range(arch.layers):
            for role in arch.linear_roles:
                scale = checkpoint.optional(f"{arch.module(role, layer)}.pre_quant_scale")
                if scale is None:
                    continue
                key = f"{layer}.{_source(role)}"
                blocked = {"o": arch.heads != arch.kv_heads, "down": not arch.gated}.get(role)
                if blocked or not np.array_equal(gains.setdefault(key, scale.numpy()), scale.numpy()):
                    raise ArtifactError(
                        f"{arch.module(role, layer)} has a smoothing scale that llama.cpp cannot apply.",
                        "Run `dvc repro` with engine=llama_cpp, so that the checkpoint is made for it.",
                    )
            head = _query_gains(arch, layer)
            if (head != 1).any():
                normed = arch.has("q_norm")
                gains[f"{layer}.{'q_norm' if normed else 'q'}"] = head if normed else np.tile(head, arch.heads)
        return cls(arch, gains)

    def norm(self, tensor: torch.Tensor, role: str, layer: int) -> torch.Tensor:
        """A norm's weight or bias."""
        gain = self.gains.get(f"{layer}.{role}")
        return tensor if gain is None else tensor * torch.from_numpy(gain)

    def linear(self, stored: Linear, role: str, layer: int) -> Linear:
        if (found := self._row_gains(role, layer)) is not None:
            gain = torch.from_numpy(found)
            stored = replace(stored, bias=None if stored.bias is None else stored.bias * gain)
            if stored.scales is None:
                stored = replace(stored, values=stored.values * gain[:, None])
            else:
                stored = replace(stored, scales=stored.scales * gain[:, None])
        order = self._row_order(role)
        return replace(stored if order is None else stored.rows(torch.from_numpy(order)), pre_scale=None)

    def delta(self, delta: Delta, role: str, layer: int) -> Delta:
        """Its input now arrives smoothed, and its output must be scaled and ordered as the layer's is."""
        gain, order = self._row_gains(role, layer), self._row_order(role)
        b = delta.b if gain is None else delta.b * gain[:, None]
        return Delta(delta.a / self.gains.get(f"{layer}.{_source(role)}", 1), b if order is None else b[order])

    def _row_gains(self, role: str, layer: int) -> np.ndarray | None:
        parts = {f"{layer}.{part}": self.arch.shape(part)[0] for part in FUSED.get(role, (role,))}
        if not parts.keys() & self.gains.keys():
            return None
        return np.concatenate([self.gains.get(key, np.ones(rows, np.float32)) for key, rows in parts.items()])

    def _row_order(self, role: str) -> np.ndarray | None:
        """llama.cpp's Llama turns neighbouring channels together; transformers' turns the two halves of a head."""
        arch = self.arch
        if role not in ("q", "k") or arch.rope is None or arch.rope.interleaved == LAYOUTS[arch.family].interleaved:
            return None
        return np.arange(arch.shape(role)[0]).reshape(-1, 2, arch.head_dim // 2).swapaxes(1, 2).reshape(-1)


def _source(role: str) -> str:
    return NORM_BEFORE.get(role) or _FED_BY_ROWS_OF[role]


def _query_gains(arch: Architecture, layer: int) -> np.ndarray:
    """[head_dim]: what q . k needs beyond a plain rotation and 1 / sqrt(head_dim).

    llama.cpp has a key for RoPE's magnitude, but applies it again to every cached key whenever it shifts positions.
    """
    gains = np.full(arch.head_dim, arch.attention_scales[layer] / arch.head_dim**-0.5)
    if arch.rope:
        gains[: arch.rope.dims] *= arch.rope.magnitude**2
    return gains.astype(np.float32)
