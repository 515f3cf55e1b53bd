"""A Triton product for few tokens, which reads each weight once, in its stored format."""

# Triton reads annotations, so its kernels carry only its own.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from pipeline.engines.aoti.hints import prefetch, start_next, wait
from pipeline.engines.aoti.routing import TILE, Routing

_RESIDENT = 256  # blocks that a card holds at once, with four stages each


class _Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int  # of the pipeline that loads the tiles
    parts: int
    tokens: int = 16
    groups: int = 1  # of INT4 columns, which the warps of a block take side by side
    lead: int = 1  # how many steps before its end a block lets the next kernel start


def _tiling(x: Tensor, values: Tensor, scales: Tensor | None, parts: int | None, narrow: bool, dense: bool) -> _Tiling:
    """Tuned on an H200. `parts` is None if it may be chosen. A `narrow` INT4 tile takes 8 tokens."""
    rows, columns = values.shape[-2:]

    def split(tile_rows: int, step: int, blocks: int, most: int = 4) -> int:
        return parts or max(1, min(round(blocks / -(-rows // tile_rows)), most, columns // step))

    if values.dtype == torch.uint8 and scales is not None:
        # Unpacking bounds INT4, not memory, so the work is spread evenly over many warps.
        group = columns // scales.shape[-2]
        if not narrow or group > 128:
            return _Tiling(32, group, 2, 3, split(32, group, 1024, most=8))
        if parts is None and rows >= 4096:
            return _Tiling(64, group, 4, 4, split(64, group, 224), tokens=8)
        if rows < 4096 < columns:
            return _Tiling(16, group, 4, 3, split(16, 4 * group, 384), tokens=8, groups=4)
        return _Tiling(16, group, 2, 4, split(16, 2 * group, 384), tokens=8, groups=2)
    if values.dtype == torch.int8:
        return _Tiling(32, 256, 2, 3, split(32, 256, 512))
    tiles = -(-rows // 64)
    if x.dtype == torch.float8_e4m3fn and parts is None and columns in (2048, 3072, 4096) and rows <= 3072:
        # So small a matrix is loaded whole while attention still runs.
        return _Tiling(64, 1024, 4, 2, columns // 1024)
    step = 256 // values.itemsize
    parts = split(64, step, _RESIDENT)
    stages = 4 if dense and tiles * parts <= _RESIDENT else 3
    return _Tiling(64, step, 4, stages, parts, lead=2 if dense and x.dtype == torch.float8_e4m3fn else 1)


def product(
    x: Tensor,
    values: Tensor,
    scales: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    parts: int | None = None,
    gated_type: torch.dtype | None = None,
    gated_scale: Tensor | None = None,
    routing: Routing | None = None,
    few_rows: bool = False,
) -> Tensor:
    """`x` is [tokens, in]. Returns float32 [parts, tokens, out]; see `linears` for the layouts.

    With `gated_type`, returns silu(first half) * second half instead, as [1, tokens, out / 2] of that type. If that
    is FP8, `gated_scale` is its scale. With `routing`, the weights are those of experts, and the output has a row for
    each pair. For `few_rows`, see `Setup`.
    """
    tokens, columns = x.shape
    stored_rows = values.shape[-2]
    packed = values.dtype == torch.uint8
    rows = stored_rows * (2 if packed else 1)
    experts, members, share = (routing.experts, routing.tiles, routing.share) if routing else (None, None, 1)
    if gated_type or routing:  # the choices of experts keep the GPU busy
        parts = 1
    tiling = _tiling(x, values, scales, parts, narrow=few_rows and members is None, dense=not routing)
    tile_tokens = tiling.tokens if members is None else TILE
    token_tiles = (tokens + tile_tokens - 1) // tile_tokens if experts is None else experts.shape[0]
    tokens = tokens * share
    out = x.new_empty((tiling.parts, tokens, rows // 2 if gated_type else rows), dtype=gated_type or torch.float32)
    wrap_triton(_product_overlapped)[-(-stored_rows // tiling.rows), tiling.parts, token_tiles](
        *(x.contiguous(), values, scales, input_scale, bias, None if residual is None else residual.contiguous()),
        *(gated_scale, experts, members, out, tokens),
        *(rows, columns, packed, gated_type is not None, tiling.parts, share),
        *(tile_tokens, tiling.rows, tiling.columns, tiling.groups, tiling.lead),
        2 if x.dtype == torch.float32 else tiling.stages,
        num_warps=tiling.warps,
    )
    return out


@triton.jit
def _nibbles(packed):
    """Low and high nibbles as bfloat16. 0x4308 is 136, and a nibble XORed into it gives 136 plus its signed value."""
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 a, b; shr.b32 b, $4, 4; "
        "lop3.b32 a, $4, 0x0f0f0f0f, 0x08080808, 0x6a; lop3.b32 b, b, 0x0f0f0f0f, 0x08080808, 0x6a; "
        "prmt.b32 $0, a, 0x43, 0x4140; prmt.b32 $1, a, 0x43, 0x4342; "
        "prmt.b32 $2, b, 0x43, 0x4140; prmt.b32 $3, b, 0x43, 0x4342; }",
        "=r,=r,=r,=r,r",
        [packed],
        (tl.bfloat16, tl.bfloat16),
        True,
        4,
    )
    zero = tl.full((1, 1), 136, tl.bfloat16)
    return low - zero, high - zero


@triton.jit
def _addend(bias, residual, row, token, live, OUT: tl.constexpr):
    total = tl.zeros(live.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + row + 0 * token, live, 0.0)
    if residual is not None:
        total += tl.load(residual + token * OUT + row, live, 0.0)
    return total


@triton.jit
def _tile(
    values,
    scales,
    row,
    step,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    PACKED: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The weights of one step and, if they are packed, the scales of their low and high nibbles."""
    group = step
    if GROUPS > 1:
        group = (step * GROUPS + tl.arange(0, GROUPS))[:, None, None]
        if IN % (GROUPS * COLUMNS) != 0:
            group = tl.minimum(group, IN // COLUMNS - 1)
    column = group * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    block = tl.load(values + column) if IN % COLUMNS == 0 else tl.load(values + column, column < IN, 0.0)
    low_scale = 1.0
    high_scale = 1.0
    if PACKED:
        low_scale = tl.load(scales + group * OUT + row)
        high_scale = tl.load(scales + group * OUT + row + OUT // 2)
    return block, low_scale, high_scale


@triton.jit
def _prefetch_start(
    values,
    scales,
    step,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    PACKED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """About one tile. More would hold up the small kernel that runs meanwhile."""
    LINE: tl.constexpr = 512 // values.dtype.element_ty.primitive_bitwidth  # elements in 64 bytes
    lines = tl.arange(0, max(GROUPS * COLUMNS // LINE, 4))[None, :]
    prefetch(values + tl.minimum(step * GROUPS * COLUMNS + lines * LINE, IN - 1))
    if PACKED:
        group = tl.minimum(step * GROUPS + tl.arange(0, 4), IN // COLUMNS - 1)[:, None]
        line = tl.arange(0, ROWS // 8)[None, :]
        row = tl.minimum(tl.program_id(0) * ROWS + line // 2 * 16, OUT // 2 - 1)
        prefetch(scales + group * OUT + line % 2 * (OUT // 2) + row)


@triton.jit
def _store_gated(target, gate, up, divisor, live):
    inner = gate * tl.sigmoid(gate) * up / divisor
    if target.dtype.element_ty == tl.float8e4nv:
        inner = tl.clamp(inner, -448.0, 448.0, tl.PropagateNan.ALL)
    tl.store(target, inner.to(target.dtype.element_ty), live)


@triton.jit
def _product_overlapped(
    x,
    values,
    scales,
    input_scale,
    bias,
    residual,
    gated_scale,
    experts,
    members,
    out,
    tokens,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    PACKED: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
    SHARE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    LEAD: tl.constexpr,
    STAGES: tl.constexpr,
):
    # The weights are the left operand, so that the tensor core's long side is theirs.
    STORED: tl.constexpr = OUT // 2 if PACKED else OUT
    STEP: tl.constexpr = GROUPS * COLUMNS
    STEPS: tl.constexpr = (IN + STEP - 1) // STEP
    part = tl.program_id(1)
    first = part * STEPS // PARTS
    steps = STEPS // PARTS if STEPS % PARTS == 0 else (part + 1) * STEPS // PARTS - first
    ONCE: tl.constexpr = STEPS == PARTS and members is None  # then the only tile need not wait
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    lane = tl.arange(0, TOKENS)[None, :]
    token = tl.program_id(2) * TOKENS + lane
    if experts is not None:
        expert = tl.load(experts + tl.program_id(2))
        values += expert * STORED * IN
        if scales is not None:
            scales += expert * OUT * (IN // COLUMNS if PACKED else 1)
        if bias is not None:
            bias += expert * OUT
        if members is None:
            token = tl.where(lane == 0, tl.program_id(2), tokens)
        else:
            steps = tl.where(tl.load(members + tl.program_id(2) * TOKENS) < 0, 0, steps)
            member = tl.load(members + token).to(tl.int32)
            token = tl.where(member < 0, tokens, member)
    x += token // SHARE * IN
    live = (row < STORED) & (token < tokens)
    safe_row = row if STORED % ROWS == 0 else tl.minimum(row, STORED - 1)
    if GATED and not PACKED:
        # A tile takes rows of the gate and of the up projection in turn.
        safe_row = safe_row // 2 + safe_row % 2 * (OUT // 2)
        row = safe_row
    values += safe_row.to(tl.int64) * IN
    if ONCE:
        early = _tile(values, scales, safe_row, first, OUT, IN, PACKED, COLUMNS, GROUPS)
    elif members is None:
        _prefetch_start(values, scales, first, OUT, IN, PACKED, ROWS, COLUMNS, GROUPS)
    # Everything that the end needs is asked for now, so that its latency hides behind the weights.
    divisor = 1.0 if gated_scale is None else tl.load(gated_scale)
    gain = tl.full((ROWS, 1), 1.0, tl.float32)
    if scales is not None and not PACKED:
        gain = tl.load(scales + safe_row)
    if input_scale is not None:
        gain *= tl.load(input_scale)
    wait()
    addend = _addend(bias, residual, row, token, live & (part == 0), OUT)
    if PACKED:
        upper_addend = _addend(bias, residual, row + STORED, token, live & (part == 0), OUT)

    total = tl.zeros((GROUPS, ROWS, TOKENS) if GROUPS > 1 else (ROWS, TOKENS), tl.float32)
    upper = tl.zeros_like(total)
    for step in tl.range(steps, num_stages=STAGES):
        if step == tl.maximum(steps - LEAD, 0):  # any earlier, and waiting blocks would crowd into the few free places
            start_next()
        group = first + step
        if GROUPS > 1:
            group = group * GROUPS + tl.arange(0, GROUPS)[:, None, None]
        column = group * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        inputs = tl.load(x + column, token < tokens if IN % STEP == 0 else (token < tokens) & (column < IN), 0.0)
        if ONCE:
            block, low_scale, high_scale = early
        else:
            block, low_scale, high_scale = _tile(
                values, scales, safe_row, first + step, OUT, IN, PACKED, COLUMNS, GROUPS
            )
        if PACKED:
            low, high = _nibbles(block)
            total += tl.dot(low.to(inputs.dtype), inputs, input_precision="ieee") * low_scale
            upper += tl.dot(high.to(inputs.dtype), inputs, input_precision="ieee") * high_scale
        else:
            total += tl.dot(block.to(inputs.dtype), inputs, input_precision="ieee")
    if GROUPS > 1:
        total = tl.sum(total, 0)
        upper = tl.sum(upper, 0)

    total = total * gain + addend
    if GATED and PACKED:
        _store_gated(out + token * STORED + row, total, upper + upper_addend, divisor, live)
    elif GATED:
        gate, up = tl.split(tl.reshape(tl.trans(total), (TOKENS, ROWS // 2, 2)))
        pair = (tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2))[None, :]
        line = tl.trans(token)
        _store_gated(out + line * (OUT // 2) + pair, gate, up, divisor, (line < tokens) & (pair < OUT // 2))
    else:
        target = out + (part * tokens + token) * OUT + row
        tl.store(target, total, live)
        if PACKED:
            tl.store(target + STORED, upper + upper_addend, live)
