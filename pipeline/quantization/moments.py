"""The second moments of what the linear layers of a block read."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.models.decoder import Block
from pipeline.models.mixers import Attention
from pipeline.models.pieces import Norm
from pipeline.models.products import FastProducts, linear

_BAND = 256  # rows of the lower triangle that one product gives
_DAMPING = 0.01
_DAMPING_FOR_FEW_TOKENS = 0.25  # more, for each column to a token: most of a correlation is then chance
_FLOOR = 1e-3  # of the median column's energy. The mean can be a thousand times the median.


class Moments:
    """Of one layer's input. With `diagonal`, only each column's own."""

    def __init__(self, *, diagonal: bool = False) -> None:
        self._diagonal = diagonal
        self._sums = torch.empty(0)
        self._tokens = 0

    def add(self, x: Tensor) -> None:
        x = x.detach().flatten(0, -2).float()
        columns = x.shape[1]
        if not self._tokens:
            self._sums = x.new_zeros((columns,) if self._diagonal else (columns, columns))
        self._tokens += len(x)
        if self._diagonal:
            self._sums += x.square().sum(0)
            return
        x = x.T.contiguous()
        for start in range(0, columns, _BAND):
            self._sums[start : start + _BAND, : start + _BAND] += linear(x[start : start + _BAND], x[: start + _BAND])

    @classmethod
    def pooled(cls, parts: Collection["Moments"]) -> "Moments":
        whole = cls()
        whole._sums = sum((part._sums for part in parts), torch.tensor(0.0))
        whole._tokens = sum(part._tokens for part in parts)
        return whole

    def energies(self) -> Tensor:
        """[columns]: mean squares."""
        return (self._sums if self._diagonal else self._sums.diagonal()) / self._tokens

    def hessian(self) -> Tensor:
        """[columns, columns], damped, so that it has a Cholesky factor whatever the text."""
        energies = self.energies()
        damping = _DAMPING + _DAMPING_FOR_FEW_TOKENS * len(energies) / self._tokens
        below = self._sums.tril(-1).div_(self._tokens)
        hessian = below + below.T
        floor = _FLOOR * energies.median().clamp(min=1e-6 * float(energies.max()) or 1)
        hessian.diagonal().copy_(energies * (1 + damping) + floor)
        return hessian


@dataclass(frozen=True)
class Input:
    """What some modules read. Smoothing rescales it for all of them alike."""

    # The modules that are rounded, grouped by the tokens that they see: each routed expert sees only its own.
    readers: tuple[tuple[str, ...], ...]
    norm: Norm | None = None  # that makes it
    floats: tuple[str, ...] = ()  # modules that read it too, and are not rounded
    repeats: tuple[int, int] | None = None  # of attention's output: value heads, and the query heads that share each

    @property
    def modules(self) -> list[str]:
        return [name for reader in self.readers for name in reader]


def block_inputs(block: Block, excluded: Collection[str] = ()) -> list[Input]:
    left = [one.module for one in block.modules if not one.keep_float and one.module not in excluded]
    routed = [tuple(expert.inputs.modules) for expert in block.experts.routed] if block.experts else []
    inputs = []
    for siblings in block.siblings:
        rounded = [name for name in siblings.quantized if name in left]
        experts = [reader for reader in routed if reader[0] in rounded]
        dense = tuple(name for name in rounded if not any(name in reader for reader in experts))
        if readers := tuple(filter(None, [dense, *experts])):
            inputs.append(Input(readers, siblings.norm, tuple(one for one in siblings.modules if one not in rounded)))
        left = [name for name in left if name not in rounded]
    mixer = block.mixer
    repeats = {mixer.o.module: (mixer.kv_heads, mixer.heads // mixer.kv_heads)} if isinstance(mixer, Attention) else {}
    return inputs + [Input(((name,),), repeats=repeats.get(name)) for name in dict.fromkeys(left)]


@contextmanager
def watching(model: Any, inputs: Collection[Input], *, diagonal: bool) -> Iterator[dict[tuple[str, ...], Moments]]:
    """By reader. They grow while `model` runs."""
    moments = {reader: Moments(diagonal=diagonal) for one in inputs for reader in one.readers}
    with ExitStack() as undo:
        for reader, own in moments.items():
            layer = model.get_submodule(reader[0])
            undo.enter_context(layer.register_forward_pre_hook(lambda _, args, own=own: own.add(args[0])))
        if moments:
            undo.enter_context(FastProducts())
        yield moments
