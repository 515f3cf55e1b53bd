"""The KV cache: which slot each row lives in, how long it is, and eviction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.engines.aoti.attention import rotate
from pipeline.engines.aoti.linears import to_fp8
from pipeline.engines.aoti.plan import Setup


class KvCache:
    """Keys are kept after RoPE, at their place in the slot plus `shift`."""

    def __init__(self, layers: int, setup: Setup) -> None:
        self._setup = setup
        self.tensor = torch.empty((layers, *setup.cache_shape), dtype=setup.cache_type, device=setup.device)
        self.layers = self.tensor.unbind()
        self.start(1)

    def start(self, rows: int) -> None:
        if rows > self._setup.cache_shape[1]:
            raise ValueError(f"{rows} rows were asked for; the cache has {self._setup.cache_shape[1]}.")
        self.slots = list(range(rows))
        self.lengths = [0] * rows
        self.shift = 0
        self._sinks: Tensor | None = None

    def reserve(self, row: int, tokens: int) -> int:
        """Lengthen a row, and return where its new tokens go. The GPU kernels do not check bounds themselves."""
        first = self.lengths[row]
        room = self._setup.cache_shape[3]
        if first + tokens > room:
            raise ValueError(f"A row would hold {first + tokens} tokens; the cache takes {room}.")
        self.lengths[row] += tokens
        return first

    def reorder(self, parents: Sequence[int]) -> None:
        """A parent's first child takes over its slot, so only further children are copied."""
        sources = [self.slots[parent] for parent in parents]
        free = sorted(set(range(self._setup.cache_shape[1])) - set(sources), reverse=True)
        self.slots = []
        self.lengths = [self.lengths[parent] for parent in parents]
        for source, length in zip(sources, self.lengths, strict=True):
            slot = free.pop() if source in self.slots else source
            if slot != source:
                self.tensor[:, :, slot, :, :length] = self.tensor[:, :, source, :, :length]
            self.slots.append(slot)

    def evict(self, keep: int, drop: int, frequencies: Tensor) -> None:
        """Attention sees only differences of position, so the sinks move forward rather than the rest back.

        They are rotated from a float32 copy. Rotating a rounded key again and again would pile up its errors.
        `frequencies` is [layers, head_dim / 2].
        """
        frequencies = frequencies[:, None, None]
        (slot,) = self.slots
        (length,) = self.lengths
        row = self.tensor[:, :, slot]  # [layers, 2, kv_heads, tokens, head_dim]
        if self._sinks is None or self._sinks.shape[2] != keep:
            self._sinks = _rotated(row[:, 0, :, :keep].float(), -self.shift * frequencies)
        for layer in row:
            layer[:, :, keep : length - drop] = layer[:, :, keep + drop : length].clone()
        self.shift += drop
        self.lengths = [length - drop]
        sinks = _rotated(self._sinks, self.shift * frequencies)
        row[:, 0, :, :keep] = (to_fp8(sinks) if self._setup.fp8_cache else sinks).to(row.dtype)


def _rotated(keys: Tensor, angles: Tensor) -> Tensor:
    return rotate(keys, angles.cos().float(), angles.sin().float())
