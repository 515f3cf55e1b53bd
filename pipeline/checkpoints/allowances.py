"""How far rounding may move a weight. The bounds come from the original weights, never from the stored scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.formats import Method, Scheme

# Either side may have been held in bfloat16, and smoothing or merging may have rounded it there a few times.
_SLACK = 2**-6
_TINIEST = 2**-24  # the smallest float16
_ROWS_AT_ONCE = 1024
_UNIFORM = 12**-0.5  # the root mean square of rounding to a step of 1


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """Shares of a group's peak: the largest magnitude among the original weights that have one scale."""

    name: str
    group: int | None = None  # columns; None is a whole row
    worst: float = 0.0  # for any one weight
    rms: float | None = None  # for the root mean square over a module, where that is the tighter bound
    rms_spread: float = 0.0  # the share by which that may be exceeded where one group outweighs all the others
    row_rms: float | None = None  # for the root mean square over each row, where `worst` is too wide to show a lost one
    relative: float = 0.0  # for any one weight, as a share of itself
    floor: float = 0.0  # as a share of the module's peak, where scales are rounded too


FLOAT = Allowance(name="floating point")
_BY_KIND = {
    "float": FLOAT,
    # Rounding to nearest is off by half a step at most, and a step is the peak over the largest integer.
    "int8": Allowance(name="int8", worst=0.5 / 127),
    # Three bits of mantissa. Siblings share one scale, so the smallest numbers depend on another module's peak.
    "fp8": Allowance(name="fp8", relative=2**-4, floor=2**-14),
    # The widest gap, from 4 to 6, is a third of the peak. The scale of a block is itself in FP8.
    "nvfp4": Allowance(name="nvfp4", group=16, worst=0.2, floor=2**-12),
}


def allowance(scheme: Scheme, method: Method) -> Allowance:
    if method.compensate and scheme.weights not in ("float", "fp8"):
        # GPTQ moves a weight on purpose, but never by more than three steps, and its search bounds the step.
        levels = 2 ** (scheme.bits - 1)
        group = scheme.supergroup or scheme.group
        bounds = {"worst": 3 / (levels - 2), "rms": 0.85 / levels, "rms_spread": 2.0, "floor": 2**-12}
        return Allowance(name=f"{scheme.weights}, by GPTQ", group=group, **bounds)
    if scheme.weights != "int4":
        return _BY_KIND[scheme.weights]
    if method.clip:
        # Clipping may cut a peak by 0.36. It lowers the error of the output, and may raise that of the weights.
        return Allowance(name="int4, clipped", group=scheme.group, worst=0.37, rms=2 * _UNIFORM / 7)
    return Allowance(name="int4", group=scheme.group, worst=0.5 / 7)


def excess(stored: Tensor, original: Tensor, allowed: Allowance) -> float:
    """The error of `stored` as a share of what is allowed: 1 or less is sound. Both are [rows, columns]."""
    floor = allowed.floor * float(original.abs().max()) + _TINIEST if allowed.floor else _TINIEST
    largest = 0.0
    squared_errors = 0.0
    squared_peaks = 0.0
    fourth_powers = 0.0
    for ours, theirs in zip(stored.split(_ROWS_AT_ONCE), original.split(_ROWS_AT_ONCE), strict=True):
        group = allowed.group or theirs.shape[1]
        theirs = theirs.float().unflatten(1, (-1, group))
        error = (ours.float().unflatten(1, (-1, group)) - theirs).abs_().nan_to_num_(nan=1e30, posinf=1e30)
        size = theirs.abs()
        peaks = size.amax(2, keepdim=True)
        if allowed.rms:
            squared_errors += float(torch.linalg.vector_norm(error)) ** 2
            squared_peaks += group * float(torch.linalg.vector_norm(peaks)) ** 2
            fourth_powers += group**2 * float(peaks.double().pow(4).sum())
        if allowed.row_rms:
            limits = allowed.row_rms * peaks.square().mean((1, 2)).sqrt() + floor
            largest = max(largest, float((error.square().mean((1, 2)).sqrt() / limits).max()))
        # A merged weight near zero keeps the rounding of the two larger numbers whose sum it is.
        bound = size.mul_(allowed.relative + _SLACK).add_(peaks * (allowed.worst + _SLACK / 32) + floor)
        largest = max(largest, float(error.div_(bound).max()))
    if allowed.rms and squared_peaks:
        groups = squared_peaks**2 / fourth_powers  # how many of them count in the mean
        limit = allowed.rms * (1 + allowed.rms_spread / groups**0.5)
        largest = max(largest, (squared_errors / squared_peaks) ** 0.5 / limit)
    return min(largest, 1e9)
