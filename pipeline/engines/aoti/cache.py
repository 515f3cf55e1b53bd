"""The KV cache: which slot each row lives in, how long it is, and eviction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.engines.aoti.attention import rotate
from pipeline.engines.aoti.linears import to_fp8
from pipeline.engines.aoti.plan import Setup
from pipeline.models.decoder import Model
from pipeline.models.mixers import SharedAttention


class KvCache:
    """Keys are kept after RoPE, at their place in the slot plus `shift`."""

    def __init__(self, model: Model, setup: Setup) -> None:
        self._setup = setup
        setups = setup.by_layer(model)
        sources = {
            layer: block.mixer.source
            for layer, block in enumerate(model.blocks)
            if isinstance(block.mixer, SharedAttention)
        }
        # Layers with caches of one shape lie in one tensor, so that a beam is copied at once.
        self._groups: list[tuple[list[int], Tensor]] = []
        own: dict[int, Tensor] = {}
        for kind in dict.fromkeys(setups):
            layers = [layer for layer, other in enumerate(setups) if other == kind and layer not in sources]
            tensor = torch.empty((len(layers), *kind.cache_shape), dtype=kind.cache_type, device=kind.device)
            self._groups.append((layers, tensor))
            own.update(zip(layers, tensor, strict=True))
        self.layers = [own[sources.get(layer, layer)] for layer in range(model.layers)]
        self.start(1)

    def start(self, rows: int) -> None:
        if rows > self._setup.cache_shape[1]:
            raise ValueError(f"{rows} rows were asked for; the cache has {self._setup.cache_shape[1]}.")
        self.slots = list(range(rows))
        self.lengths = [0] * rows
        self.shift = 0
        self._sinks: dict[int, Tensor] = {}  # by group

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
                for _, tensor in self._groups:
                    tensor[:, :, slot, :, :length] = tensor[:, :, source, :, :length]
            self.slots.append(slot)

    def evict(self, keep: int, drop: int, frequencies: Sequence[Tensor]) -> None:
        """Attention sees only differences of position, so the sinks move forward rather than the rest back.

        They are rotated from a float32 copy. Rotating a rounded key again and again would pile up its errors.
        `frequencies` has those of each layer.
        """
        (slot,) = self.slots
        (length,) = self.lengths
        for group, (layers, tensor) in enumerate(self._groups):
            rates = torch.stack([frequencies[layer] for layer in layers])[:, None, None]
            row = tensor[:, :, slot]  # [layers, 2, kv_heads, tokens, head_dim]
            if group not in self._sinks or self._sinks[group].shape[2] != keep:
                self._sinks[group] = _rotated(row[:, 0, :, :keep].float(), -self.shift * rates)
            for layer in row:
                layer[:, :, keep : length - drop] = layer[:, :, keep + drop : length].clone()
            sinks = _rotated(self._sinks[group], (self.shift + drop) * rates)
            row[:, 0, :, :keep] = (to_fp8(sinks) if self._setup.fp8_cache else sinks).to(row.dtype)
        self.shift += drop
        self.lengths = [length - drop]


def _rotated(keys: Tensor, angles: Tensor) -> Tensor:
    return rotate(keys, angles.cos().float(), angles.sin().float())
