"""The integers of each kind of weights, and the search for the scales that fit a matrix to them."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.checkpoints.linear import IQ4_NL_VALUES, float16_above, two_level
from pipeline.formats import Scheme

_WEIGHTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 25}  # on a CPU, what its cache holds
# Where a group's peak may land, in steps beyond the lowest integer. Beyond it, the peak is clipped.
_OVERSHOOT = (-1.0, -0.6, -0.3, 0.0, 0.3, 0.6, 1.0)
_OVERSHOOT_AT_THE_TOP = (-1.4, -0.9)
_FARTHEST = 2.0  # steps either way; the gate's allowances rest on it


class Grid:
    """Integers from `-levels * step` to about `(levels - 1) * step`. Only IQ4_NL's are uneven, or further apart."""

    def __init__(self, scheme: Scheme, device: torch.device) -> None:
        self.scheme = scheme
        self.levels = 2 ** (scheme.bits - 1)
        self.step = 1.0
        self.nearest: Callable[[Tensor], Tensor] = lambda x: x.round_().clamp_(-self.levels, self.levels - 1)
        if scheme.weights == "iq4_nl":
            self.step = -IQ4_NL_VALUES[0] / self.levels
            self.nearest = _by_table(torch.tensor(IQ4_NL_VALUES, dtype=torch.float32, device=device))

    def scales(self, weight: Tensor, importance: Tensor, *, signed: bool) -> Tensor:
        """[rows, groups] for [rows, columns]: those with the least squared error, each column's by its importance."""
        group = self.scheme.group or weight.shape[1]
        importance = (importance / importance.median()).view(-1, group)
        rows = max(1, _WEIGHTS_AT_ONCE[weight.device.type] // weight.shape[1])
        parts = weight.unflatten(1, (-1, group)).split(rows)
        scales = torch.cat([self._searched(part, importance, signed) for part in parts])
        if not self.scheme.supergroup:
            return float16_above(scales.abs()).copysign(scales)
        outer, inner = two_level(scales, self.scheme.supergroup // group)
        # With a largest integer of 127, an engine's writer finds these very two levels again.
        inner = torch.where(inner.abs() == inner.abs().amax(2, keepdim=True), 127 * inner.sign(), inner)
        return (outer * inner).flatten(1)

    def _searched(self, groups: Tensor, importance: Tensor, signed: bool) -> Tensor:
        """Each candidate rounds the group, and least squares then fits the scale to those integers."""
        lowest, highest = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        peaks = torch.maximum(-lowest, highest).clamp(min=1e-20)
        if signed:  # there is one more integer below zero than above, so the peak goes there
            peaks = torch.where(highest > -lowest, -peaks, peaks)
        unit = groups / peaks
        weighted = unit * importance
        candidates = [self.levels + steps for steps in _OVERSHOOT]
        candidates += [(self.levels + steps) * (-1 if signed else 1) for steps in _OVERSHOOT_AT_THE_TOP]
        if self.scheme.bits == 8:  # the others would gain next to nothing
            candidates = candidates[:1]
        narrowest, widest = (1 / (self.step * (self.levels + steps)) for steps in (_FARTHEST, -_FARTHEST))
        best = torch.full_like(peaks, torch.inf)
        chosen = torch.zeros_like(peaks)
        for reach in candidates:
            integers = self.nearest(unit * (reach * self.step))
            product = (weighted * integers).sum(2, keepdim=True)
            energy = integers.square_().mul_(importance).sum(2, keepdim=True).clamp_(min=1e-30)
            scale = (product / energy).abs_().clamp_(narrowest, widest) * (1 if reach > 0 else -1)
            error = scale * (scale * energy - 2 * product)
            chosen = torch.where(error < best, scale, chosen)
            best = torch.minimum(error, best)
        return (chosen * peaks)[..., 0]


def _by_table(values: Tensor) -> Callable[[Tensor], Tensor]:
    """The borders between the values are all multiples of a half, so a table of halves finds the nearest."""
    halves = torch.arange(512, device=values.device) / 2 - 127.75
    table = values[(halves[:, None] - values).abs().argmin(1)]
    return lambda x: table.index_select(0, x.mul_(2).add_(256).clamp_(0, 511).int().flatten()).view(x.shape)
