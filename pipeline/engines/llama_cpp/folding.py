"""Factors that llama.cpp's graphs have no place for, moved into the weights beside them. No integer changes.

Adapters must follow the weights, so the same `RowGains` rewrite both, and an engine with adapters keeps them in a file.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.llama_cpp.layout import LAYOUTS, unfoldable_roles
from pipeline.errors import ArtifactError
from pipeline.models.decoder import Attention, Decoder, Norm
from pipeline.models.lora import Delta

# For each linear role, the norm or the projection whose output it reads.
_SOURCES = {
    **dict.fromkeys(("qkv", "q", "k", "v"), "attn_norm"),
    **dict.fromkeys(("gate_up", "gate", "up"), "mlp_norm"),
    "o": "v",
    "down": "up",
}
_STACKED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


@dataclass(frozen=True)
class RowGains:
    decoder: Decoder
    # "<layer>.<source>": float32 factors on the output of a norm or of a single projection.
    gains: dict[str, np.ndarray]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RowGains":
        decoder = checkpoint.model.described()
        gains: dict[str, np.ndarray] = {}
        for layer, block in enumerate(decoder.blocks):
            for role, projections in block.linears.items():
                for module in projections.modules:
                    scale = checkpoint.optional(f"{module}.pre_quant_scale")
                    if scale is None:
                        continue
                    shared = gains.setdefault(f"{layer}.{_SOURCES[role]}", scale.numpy())
                    if role in unfoldable_roles(block) or not np.array_equal(shared, scale.numpy()):
                        raise ArtifactError(
                            f"{module} has a smoothing scale that llama.cpp cannot apply.",
                            "Run `dvc repro` with engine=llama_cpp, so that the checkpoint is made for it.",
                        )
            head = _query_gains(block.mixer)
            if (head == 1).all():
                continue
            if block.mixer.q_norm:
                gains[f"{layer}.q_norm"] = head
            else:
                gains[f"{layer}.q"] = np.tile(head, block.mixer.heads)
        return cls(decoder, gains)

    def norm(self, tensor: torch.Tensor, norm: Norm, layer: int) -> torch.Tensor:
        """The weight or bias of one of a block's norms."""
        block = self.decoder.blocks[layer]
        sources = {block.mixer_norm: "attn_norm", block.mixer.q_norm: "q_norm", block.ffn_norm: "mlp_norm"}
        gain = self.gains.get(f"{layer}.{sources[norm]}") if norm in sources else None
        return tensor if gain is None else tensor * torch.from_numpy(gain)

    def linear(self, stored: Linear, role: str, layer: int) -> Linear:
        if (found := self._row_gains(role, layer)) is not None:
            gain = torch.from_numpy(found)
            stored = replace(stored, bias=None if stored.bias is None else stored.bias * gain)
            if stored.scales is None:
                stored = replace(stored, values=stored.values * gain[:, None])
            else:
                stored = replace(stored, scales=stored.scales * gain[:, None])
        order = self._row_order(role, layer)
        return replace(stored if order is None else stored.rows(torch.from_numpy(order)), pre_scale=None)

    def delta(self, delta: Delta, role: str, layer: int) -> Delta:
        """Its input now arrives smoothed, and its output must be scaled and ordered as the layer's is."""
        gain = self._row_gains(role, layer)
        order = self._row_order(role, layer)
        b = delta.b if gain is None else delta.b * gain[:, None]
        return Delta(delta.a / self.gains.get(f"{layer}.{_SOURCES[role]}", 1), b if order is None else b[order])

    def _row_gains(self, role: str, layer: int) -> np.ndarray | None:
        linears = self.decoder.blocks[layer].linears
        parts = {f"{layer}.{part}": linears[part].shape[0] for part in _STACKED.get(role, (role,))}
        if not parts.keys() & self.gains.keys():
            return None
        return np.concatenate([self.gains.get(key, np.ones(rows, np.float32)) for key, rows in parts.items()])

    def _row_order(self, role: str, layer: int) -> np.ndarray | None:
        """llama.cpp's Llama rotates neighbouring channels together; transformers' rotates the two halves of a head."""
        attention = self.decoder.blocks[layer].mixer
        rope = attention.rope
        if role not in ("q", "k") or rope is None or rope.interleaved == LAYOUTS[self.decoder.family].interleaved:
            return None
        rows = attention.linears[role].shape[0]
        return np.arange(rows).reshape(-1, 2, attention.head_dim // 2).swapaxes(1, 2).reshape(-1)


def _query_gains(attention: Attention) -> np.ndarray:
    """[head_dim]: what q . k needs beyond a plain rotation and 1 / sqrt(head_dim).

    llama.cpp has a key for RoPE's magnitude, but applies it again to every cached key whenever it shifts positions.
    """
    gains = np.full(attention.head_dim, attention.scale / attention.head_dim**-0.5)
    if attention.rope:
        gains[: attention.rope.dims] *= attention.rope.magnitude**2
    return gains.astype(np.float32)
