"""What a calibration leaves for the `quantize` stage alone, in a folder that the checkpoint does not get.

head.safetensors    the Hessian of the head's input
N.safetensors       for `quantize=auto`: each matrix of block N in each scheme, and the factors of its smoothing
ends.safetensors    likewise for the embedding and the head
losses.json         by module and by kind, the KL that rounding it so is estimated to cost
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from pipeline.checkpoints.linear import Linear, file_tensors, unpack_int4
from pipeline.formats import Kind, Scheme

FOLDER = "candidates"
HEAD_HESSIAN = "head.safetensors"
LOSSES = "losses.json"
Losses = dict[str, dict[Kind, float]]


def file_name(layer: int | None) -> str:
    return f"{'ends' if layer is None else layer}.safetensors"


def packed(candidates: Mapping[str, Mapping[Scheme, Linear]], factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {f"{name}.factors": one.clone() for name, one in factors.items()}
    for name, options in candidates.items():
        for linear in options.values():
            own = file_tensors(f"{name}.{linear.kind}", linear)
            tensors |= {key: _smaller(tensor) for key, tensor in own.items()}
    return tensors


def _smaller(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.is_floating_point() and tensor.half().float().equal(tensor) else tensor


class Candidates:
    """Those of one block, or of the ends."""

    def __init__(self, folder: Path, layer: int | None) -> None:
        self._file = safe_open(folder / file_name(layer), "pt")
        self._names = set(self._file.keys())

    def kinds(self, name: str, schemes: Sequence[Scheme]) -> list[Kind]:
        return [scheme.weights for scheme in schemes if f"{name}.{scheme.weights}.weight" in self._names]

    def linear(self, name: str, kind: Kind) -> Linear:
        """Of the module's input as it is before any smoothing."""
        stored = self._file.get_tensor(f"{name}.{kind}.weight")
        values = unpack_int4(stored) if stored.dtype == torch.uint8 else stored
        return Linear(
            kind=kind,
            values=values,
            scales=self._file.get_tensor(f"{name}.{kind}.weight_scale").float().view(len(values), -1),
            pre_scale=self._file.get_tensor(f"{name}.factors") if f"{name}.factors" in self._names else None,
        )
