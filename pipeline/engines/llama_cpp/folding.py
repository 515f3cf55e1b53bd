"""Factors that llama.cpp's graphs have no place for, moved into the weights beside them, and rows in the order that
those graphs expect. No integer changes.

Adapters must follow the weights, so the same `RowGains` rewrite both, and an engine with adapters keeps them in a file.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.llama_cpp.engine import BLOCK, unfoldable_roles
from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.engines.llama_cpp.names import STACKED
from pipeline.errors import ArtifactError
from pipeline.models.decoder import Decoder
from pipeline.models.lora import Delta
from pipeline.models.mixers import Attending, Attention, DeltaNet, LatentAttention

# For a linear role, the projection whose rows can take its smoothing in.
_SOURCES = {"o": "v", "down": "up"}
# Checkpoints have the smoothing of these in their norms. Engines of release 0.1 may list it among their gains.
_NORM_SOURCES = dict.fromkeys(("qkv", "q", "k", "v"), "attn_norm") | dict.fromkeys(
    ("gate_up", "gate", "up"), "mlp_norm"
)


@dataclass(frozen=True)
class RowGains:
    decoder: Decoder
    # "<layer>.<role>": float32 factors on the output of a norm or of a single projection.
    gains: dict[str, np.ndarray]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "RowGains":
        decoder = checkpoint.model.described()
        gains: dict[str, np.ndarray] = {}
        for layer, block in enumerate(decoder.blocks):
            for role, projections in block.products.items():
                module = projections.modules[0]
                if (scale := checkpoint.optional(f"{module}.pre_quant_scale")) is None:
                    continue
                if role not in _SOURCES or role in unfoldable_roles(block, checkpoint.info.recipe.method.compensate):
                    raise ArtifactError(
                        f"{module} has a smoothing scale that llama.cpp cannot apply.",
                        "Run `dvc repro` with engine=llama_cpp, so that the checkpoint is made for it.",
                    )
                if role == "o" and isinstance(block.mixer, Attention):
                    scale = scale.view(block.mixer.kv_heads, -1, block.mixer.value_dim)[:, 0].flatten()
                gains[f"{layer}.{_SOURCES[role]}"] = scale.numpy()
            attention = block.mixer
            if not isinstance(attention, Attending) or ((head := _query_gains(decoder, attention)) == 1).all():
                continue
            by_head = attention.q_norm and not (isinstance(attention, Attention) and attention.norms_span_heads)
            role = "q_norm" if attention.q_norm else "q"
            gains[f"{layer}.{role}"] = head if by_head else np.tile(head, attention.heads)
        return cls(decoder, gains)

    def norm(self, tensor: Tensor, role: str, layer: int) -> Tensor:
        """The weight or bias of one of a block's norms."""
        gain = self.gains.get(f"{layer}.{role}")
        return tensor if gain is None else tensor * torch.from_numpy(gain)

    def tensor(self, tensor: Tensor, role: str, layer: int) -> Tensor:
        """One of `Block.tensors`."""
        if role in ("conv", "delta_conv"):
            tensor = tensor.flatten(1)
        if role == "log_rate":
            tensor = -tensor.exp()
        order = self._row_order(role, layer)
        return tensor if order is None else tensor[order]

    def linear(self, stored: Linear, role: str, layer: int) -> Linear:
        if (gain := self._row_gains(role, layer)) is not None:
            stored = stored.scaled(torch.from_numpy(gain))
        if (order := self._row_order(role, layer)) is not None:
            stored = stored.rows(torch.from_numpy(order))
        if (order := self._column_order(role, layer)) is not None:
            stored = _with_columns(stored, torch.from_numpy(order))
        return replace(stored, pre_scale=None)

    def undone(self, values: Tensor, role: str, layer: int) -> Tensor:
        """The matrix of floats that `linear` turns into these."""
        if (order := self._column_order(role, layer)) is not None:
            values = values[:, order.argsort()]
        if (order := self._row_order(role, layer)) is not None:
            values = values[order.argsort()]
        gain = self._row_gains(role, layer)
        return values if gain is None else values / torch.from_numpy(gain)[:, None]

    def columns(self, values: Tensor, role: str, layer: int) -> Tensor:
        """A number for each column, in the order that `linear` gives them."""
        order = self._column_order(role, layer)
        return values if order is None else values[order]

    def delta(self, delta: Delta, role: str, layer: int) -> Delta:
        """Its input now arrives smoothed, and its output must be scaled and ordered as the layer's is."""
        a = delta.a
        if (gain := self.gains.get(f"{layer}.{(_SOURCES | _NORM_SOURCES).get(role)}")) is not None:
            if role == "o" and isinstance(mixer := self.decoder.blocks[layer].mixer, Attention):
                gain = gain.reshape(mixer.kv_heads, -1).repeat(mixer.heads // mixer.kv_heads, 0).reshape(-1)
            a = a / gain
        b = delta.b
        if (gain := self._row_gains(role, layer)) is not None:
            b = b * gain[:, None]
        if (order := self._row_order(role, layer)) is not None:
            b = b[order]
        if (order := self._column_order(role, layer)) is not None:
            a = a[:, order]
        return Delta(a, b)

    def _row_gains(self, role: str, layer: int) -> np.ndarray | None:
        linears = self.decoder.blocks[layer].linears
        parts = {f"{layer}.{part}": linears[part].shape[0] for part in STACKED.get(role, (role,))}
        if not parts.keys() & self.gains.keys():
            return None
        return np.concatenate([self.gains.get(key, np.ones(rows, np.float32)) for key, rows in parts.items()])

    def _row_order(self, role: str, layer: int) -> np.ndarray | None:
        mixer = self.decoder.blocks[layer].mixer
        if isinstance(mixer, DeltaNet):
            return _delta_order(mixer, role)
        rope = mixer.rope
        if role not in ("q", "k") or rope is None or rope.interleaved == LAYOUTS[self.decoder.family].interleaved:
            return None
        # llama.cpp's Llama rotates neighbouring channels together; transformers' rotates the two halves of a head.
        return np.arange(mixer.linears[role].shape[0]).reshape(-1, 2, rope.dims // 2).swapaxes(1, 2).reshape(-1)

    def _column_order(self, role: str, layer: int) -> np.ndarray | None:
        mixer = self.decoder.blocks[layer].mixer
        return _delta_order(mixer, "delta_z") if isinstance(mixer, DeltaNet) and role == "delta_out" else None


def _query_gains(decoder: Decoder, attention: Attending) -> np.ndarray:
    """[head_dim]: what q . k needs beyond a plain rotation and the graph's own scale.

    llama.cpp has a key for RoPE's magnitude, but applies it again to every cached key whenever it shifts positions.
    """
    gains = np.full(attention.head_dim, attention.scale / LAYOUTS[decoder.family].scale(decoder, attention))
    if rope := attention.rope:
        rotated = slice(-rope.dims, None) if isinstance(attention, LatentAttention) else slice(rope.dims)
        gains[rotated] *= rope.magnitude**2
    return gains.astype(np.float32)


def _delta_order(mixer: DeltaNet, role: str) -> np.ndarray | None:
    """In transformers, neighbouring value heads share a key head. In llama.cpp, they take the key heads in turn."""
    heads = np.arange(mixer.value_heads).reshape(mixer.key_heads, -1).T.reshape(-1)
    values = np.arange(mixer.o.columns).reshape(mixer.value_heads, -1)[heads].reshape(-1)
    queries_and_keys = mixer.channels - len(values)
    channels = np.concatenate([np.arange(queries_and_keys), queries_and_keys + values])
    by_head = dict.fromkeys(("delta_a", "delta_b", "log_rate", "step_bias"), heads)
    return (by_head | {"delta_z": values, "delta_qkv": channels, "delta_conv": channels}).get(role)


def _with_columns(stored: Linear, order: Tensor) -> Linear:
    """`order` moves whole blocks, if the scales are by groups."""
    scales = stored.scales
    if scales is not None and scales.shape[1] > 1:
        scales = scales[:, order[:: min(BLOCK, stored.group_size)] // stored.group_size]
    return replace(stored, values=stored.values[:, order], scales=scales)
