"""What the layers' programs are given, made from ids and positions in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.engines.aoti.linears import look_up
from pipeline.engines.aoti.norms import normed
from pipeline.engines.aoti.plan import Setup, Weights
from pipeline.models.decoder import Decoder, Model
from pipeline.models.pieces import Rope


class Entry:
    """The tensors are `embed` (absent if the head is the embedding too) and, where the model has them, `positions`,
    `embed_gain` (on looked-up tokens), `input_gain` (on virtual ones too), and those of `Decoder.layer_inputs`."""

    def __init__(self, tensors: Weights, head: Weights, model: Model) -> None:
        self._tensors = tensors
        self._model = model
        self._matrix = (tensors, "embed") if "embed.values" in tensors else (head, "head")
        self._layer_inputs = model.layer_inputs if isinstance(model, Decoder) else None
        self.takes_table = self._layer_inputs is None  # a virtual token has no embedding for each layer

    def embed(self, ids: Tensor, positions: Tensor, table: Tensor | None) -> Tensor:
        """[n] to float32 [n, hidden]."""
        tensors = self._tensors
        vocab = self._model.vocab
        x = look_up(ids if table is None else ids.clamp(max=vocab - 1), *self._matrix)
        if "embed_gain" in tensors:
            x *= tensors["embed_gain"]
        if table is not None:
            x = torch.where(ids[:, None] < vocab, x, table[(ids - vocab).clamp(min=0)])
        if "input_gain" in tensors:
            x *= tensors["input_gain"]
        return x + tensors["positions"][positions] if "positions" in tensors else x

    def own_inputs(self, ids: Tensor, x: Tensor) -> list[list[Tensor]]:
        """For each layer, none or one: float32 [rows, new, width], from the ids and the first layer's input."""
        inputs = self._layer_inputs
        if inputs is None:
            return [[]] * self._model.layers
        tensors = self._tensors
        projected = (x @ tensors["layer_projection"].T * self._model.hidden**-0.5).unflatten(2, (-1, inputs.width))
        embedded = tensors["layer_embedding"][ids].float().view_as(projected) * inputs.width**0.5
        both = (normed(projected, inputs.norm, tensors, "layer_norm") + embedded) * 2**-0.5
        return [[own.clone(memory_format=torch.contiguous_format)] for own in both.unbind(2)]


@dataclass(frozen=True, eq=False)
class Rotation:
    """RoPE as the programs apply it, to every pair of a head. Pairs and layers without it have a frequency of 0."""

    frequencies: Tensor  # float64, because eviction lets positions grow without bound
    magnitudes: Tensor

    @classmethod
    def by_layer(cls, model: Model, setups: list[Setup]) -> list["Rotation"]:
        """Layers that rotate alike get the same object."""
        ropes = [block.mixer.rope for block in model.blocks] or [None] * model.layers
        kinds = list(zip(ropes, setups, strict=True))
        made = {kind: cls._of(*kind) for kind in set(kinds)}
        return [made[kind] for kind in kinds]

    @classmethod
    def _of(cls, rope: Rope | None, setup: Setup) -> "Rotation":
        frequencies = torch.zeros(setup.rotated_pairs, dtype=torch.float64)
        magnitudes = torch.ones_like(frequencies)
        if rope:
            frequencies[: rope.dims // 2] = torch.tensor(rope.frequencies, dtype=torch.float64)
            magnitudes[: rope.dims // 2] = rope.magnitude
        return cls(frequencies.to(setup.device), magnitudes.to(setup.device))

    def at(self, positions: Tensor) -> Tensor:
        """See `LayerInputs.rotation`."""
        rotation = torch.view_as_real(torch.polar(self.magnitudes, positions[..., None] * self.frequencies))
        return rotation.mT.to(torch.float32, memory_format=torch.contiguous_format)
