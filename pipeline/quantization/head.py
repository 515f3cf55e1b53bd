"""Rounds the output head, or the embedding. ModelOpt would smooth it with the blocks' method, and untie it."""

import torch
from torch import Tensor

from pipeline.checkpoints.linear import FP8_MAX, Linear, stack
from pipeline.formats import Scheme
from pipeline.quantization.gptq import Factors, round_matrices

_ROWS_AT_ONCE = 8192
_LARGEST = {"int8": 127, "int4": 7, "fp8": FP8_MAX}


@torch.no_grad()
def round_table(weight: Tensor, hessian: Tensor | None, scheme: Scheme) -> Linear:
    """By GPTQ, or without a Hessian to nearest."""
    parts = weight.split(_ROWS_AT_ONCE)
    if hessian is None or scheme.weights == "fp8":
        return stack([_to_nearest(rows.float(), scheme) for rows in parts])
    factors = Factors.of(hessian[None])
    return stack([round_matrices(rows.float()[None], factors, scheme, signed=True)[0] for rows in parts])


def _to_nearest(rows: Tensor, scheme: Scheme) -> Linear:
    groups = rows.unflatten(1, (-1, scheme.group or rows.shape[1]))
    peaks = groups.abs().amax(2, keepdim=True)
    scales = torch.where(peaks > 0, peaks / _LARGEST[scheme.weights], 1.0)
    scaled = (groups / scales).flatten(1)
    values = scaled.to(torch.float8_e4m3fn) if scheme.weights == "fp8" else scaled.round().to(torch.int8)
    return Linear(kind=scheme.weights, values=values, scales=scales.flatten(1))
