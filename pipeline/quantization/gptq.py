"""GPTQ: rounds a matrix a column at a time, and lets the later columns make up for each error.

The Hessian of a layer is the mean of x x^T over its inputs. An error e in a row of weights costs e H e^T at the output.
With H = U D U^T and U unit upper triangular, adding the earlier errors times U to a column before it is rounded leaves
each column only its own rounding error, times its pivot in D. Scales are fixed beforehand, so the columns can be taken
in the order of their importance and the stored layout stays as it is.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.batch_sizes import ROUNDED_WEIGHTS
from pipeline.checkpoints.linear import Linear
from pipeline.formats import Scheme
from pipeline.quantization.grids import Grid

_BLOCK = 32  # columns whose share of the earlier errors is one product
_MOST_DRIFT = 2.25  # steps by which a weight may move before it is rounded; the gate's allowances rest on it


@dataclass(frozen=True)
class Factors:
    """Of a batch of Hessians."""

    importance: Tensor  # [batch, columns]: their diagonals
    order: Tensor  # [batch, columns]: in which the columns are rounded
    feedback: Tensor  # [batch, columns, columns]: U^T, in that order
    pivots: Tensor  # [batch, columns]: D, in the stored order

    @classmethod
    def of(cls, hessians: Tensor) -> "Factors":
        importance = hessians.diagonal(dim1=1, dim2=2).clone()
        backward = importance.argsort(dim=1, stable=True)
        batch = torch.arange(len(hessians), device=hessians.device)[:, None, None]
        lower = torch.linalg.cholesky(hessians[batch, backward[:, :, None], backward[:, None, :]])
        roots = lower.diagonal(dim1=1, dim2=2).clone()
        pivots = torch.empty_like(roots).scatter_(1, backward, roots.square())
        return cls(importance, backward.flip(1), lower.div_(roots[:, None]).flip(1, 2).mT.contiguous(), pivots)


def round_matrices(weights: Tensor, factors: Factors, scheme: Scheme, *, signed: bool) -> list[Linear]:
    """`weights` is float32 [batch, rows, columns]. Unless `signed`, all scales are positive."""
    grid = Grid(scheme, weights.device)
    values = []
    scales = []
    for part in weights.split(max(1, ROUNDED_WEIGHTS // weights[:, 0].numel()), dim=1):
        pairs = zip(part, factors.importance, strict=True)
        scales.append(torch.stack([grid.scales(weight, importance, signed=signed) for weight, importance in pairs]))
        values.append(_integers(part, scales[-1], factors, grid))
    pairs = zip(torch.cat(values, 1), torch.cat(scales, 1), strict=True)
    return [Linear(kind=scheme.weights, values=own_values, scales=own_scales) for own_values, own_scales in pairs]


def _integers(weights: Tensor, scales: Tensor, factors: Factors, grid: Grid) -> Tensor:
    count, _, columns = weights.shape
    batch = torch.arange(count, device=weights.device)[:, None]
    # From here on [batch, columns, rows], in the order of rounding.
    steps = scales.mT.contiguous()
    inverses = torch.where(steps == 0, 0, 1 / steps)
    groups = factors.order // (columns // scales.shape[2])
    errors = weights.mT.contiguous()[batch, factors.order]  # each is the weight, until its column is rounded
    integers = torch.empty_like(errors, dtype=torch.int8)
    reach = _MOST_DRIFT * grid.step
    for start in range(0, columns, _BLOCK):
        block = slice(start, start + _BLOCK)
        feedback = factors.feedback[:, block]
        drifts = feedback[:, :, :start] @ errors[:, :start]
        own_steps, own_inverses = (one[batch, groups[:, block]].split(1, 1) for one in (steps, inverses))
        rounded = []
        for index, (step, inverse) in enumerate(zip(own_steps, own_inverses, strict=True)):
            row = slice(index, index + 1)
            earlier = slice(start, start + index)
            weight = errors[:, start + index, None]
            drift = torch.baddbmm(drifts[:, row], feedback[:, row, earlier], errors[:, earlier])
            rounded.append(grid.nearest(drift.mul_(inverse).clamp_(-reach, reach).addcmul_(weight, inverse)))
            weight.addcmul_(rounded[-1], step, value=-1)
        integers[:, block] = torch.cat(rounded, 1)
    return integers[batch, factors.order.argsort(1)].mT
