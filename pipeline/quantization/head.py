"""Rounds the output head to nearest. ModelOpt would smooth it with the blocks' method, and untie it."""

import torch
from torch import Tensor

from pipeline.checkpoints.linear import FP8_MAX
from pipeline.formats import Scheme

_ROWS_AT_ONCE = 8192  # even, since four-bit values are packed by pairs of rows
_LARGEST = {"int8": 127, "int4": 7, "fp8": FP8_MAX}


def round_head(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The values and the scales, as ModelOpt would store them."""
    values = []
    scales = []
    for rows in weight.split(_ROWS_AT_ONCE):
        groups = rows.float().unflatten(1, (-1, scheme.group or rows.shape[1]))
        peaks = groups.abs().amax(2, keepdim=True)
        scale = torch.where(peaks > 0, peaks / _LARGEST[scheme.weights], 1.0)
        values.append(_stored((groups / scale).flatten(1), scheme))
        scales.append(scale.flatten(1) if scheme.group else scale.flatten())
    return torch.cat(values), torch.cat(scales)


def _stored(scaled: Tensor, scheme: Scheme) -> Tensor:
    if scheme.weights == "fp8":
        return scaled.to(torch.float8_e4m3fn)
    integers = scaled.round().to(torch.int8)
    if scheme.weights == "int8":
        return integers
    nibbles = (integers & 15).to(torch.uint8)
    return nibbles[0::2] | (nibbles[1::2] << 4)
