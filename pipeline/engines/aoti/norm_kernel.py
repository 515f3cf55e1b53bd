"""A Triton RMS norm for a decode step, from the parts of the residual stream to the operand of the next product.

A kernel this small spends its time waiting for memory, one load after another. This one issues all of its loads at the
start. Inductor's loads the weight and the scale only after the sum, and so waits twice.
"""

# Triton reads annotations, so its kernels carry only its own.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from pipeline.engines.aoti.hints import start_next, wait


def rms_norm(
    stream: Tensor, weight: Tensor, eps: Tensor, operand_type: torch.dtype, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sum of float32 [parts, tokens, 1, hidden], and its norm as `operand_type`: FP8 if there is a `scale`."""
    parts, tokens, _, hidden = stream.shape
    x = stream.new_empty(stream.shape[1:])
    operand = stream.new_empty(stream.shape[1:], dtype=operand_type)
    block = 1 << (hidden - 1).bit_length()
    wrap_triton(_rms_norm_overlapped)[tokens, 1](
        *(stream.contiguous(), weight, eps, scale, x, operand, tokens, parts, hidden, block),
        num_warps=max(1, min(32, block // 128)),
    )
    return x, operand


@triton.jit
def _rms_norm_overlapped(
    parts, weight, eps, scale, summed, operand, tokens, PARTS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
):
    start_next()
    column = tl.arange(0, BLOCK)
    index = tl.program_id(0) * HIDDEN + column
    live = column < HIDDEN
    gain = tl.load(weight + column, live, 0.0)
    floor = tl.load(eps)
    divisor = 1.0 if scale is None else tl.load(scale)
    wait()
    x = tl.load(parts + index, live, 0.0)
    for part in tl.static_range(1, PARTS):
        x += tl.load(parts + part * tokens * HIDDEN + index, live, 0.0)
    tl.store(summed + index, x, live)
    normed = x * gain * (tl.rsqrt(tl.sum(x * x) / HIDDEN + floor) / divisor)
    if scale is not None:
        normed = tl.clamp(normed, -448.0, 448.0, tl.PropagateNan.ALL)
    tl.store(operand + index, normed.to(operand.dtype.element_ty), live)
