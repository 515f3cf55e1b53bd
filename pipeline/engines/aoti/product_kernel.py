"""A Triton product for few tokens, which reads each weight once, in its stored format."""

# Triton reads annotations, so its kernels carry only its own.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from pipeline.engines.aoti.routing import TILE, Routing

_TOKENS = 16  # the narrowest tile of a tensor core
# By the type of the weights: rows and bytes per row in a tile, warps, blocks to aim for, most parts. Tuned on an H200.
_FLOAT_TILE = (64, 256, 4, 256, 4)
_TILES = {torch.int8: (32, 256, 2, 512, 4), torch.uint8: (32, 128, 2, 1024, 8)}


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
) -> Tensor:
    """`x` is [tokens, in]. Returns float32 [parts, tokens, out]; see `linears` for the layouts.

    With `gated_type`, returns silu(first half) * second half instead, as [1, tokens, out / 2] of that type. If that
    is FP8, `gated_scale` is its scale. With `routing`, the weights are those of experts, and the output has a row for
    each pair.
    """
    tokens, columns = x.shape
    stored_rows = values.shape[-2]
    packed = values.dtype == torch.uint8
    rows = stored_rows * (2 if packed else 1)
    tile_rows, tile_bytes, warps, blocks, most_parts = _TILES.get(values.dtype, _FLOAT_TILE)
    tile_columns = columns // scales.shape[-2] if packed and scales is not None else tile_bytes // values.itemsize
    tiles = -(-stored_rows // tile_rows)
    tile_tokens = _TOKENS
    token_tiles = (tokens + _TOKENS - 1) // _TOKENS
    experts, members, share = None, None, 1
    if routing:
        experts, members, share = routing.experts, routing.tiles, routing.share
        tokens = tokens * share
        tile_tokens = _TOKENS if members is None else TILE
        token_tiles = experts.shape[0]
        parts = 1  # the choices keep the GPU busy
    parts = 1 if gated_type else parts or max(1, min(round(blocks / tiles), most_parts, columns // tile_columns))
    out = x.new_empty((parts, tokens, rows // 2 if gated_type else rows), dtype=gated_type or torch.float32)
    wrap_triton(_product)[tiles, parts, token_tiles](
        *(x.contiguous(), values, scales, input_scale, bias, None if residual is None else residual.contiguous()),
        *(gated_scale, experts, members, out, tokens),
        *(rows, columns, packed, gated_type is not None, parts, share, tile_tokens, tile_rows, tile_columns),
        num_warps=warps,
        num_stages=2 if x.dtype == torch.float32 else 3,
    )
    return out


@triton.jit
def _nibbles(packed):
    """Low and high nibbles as bfloat16. 0x4308 is 136, and a nibble XORed into it gives 136 plus its signed value."""
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 a, b; prmt.b32 a, $4, 0, 0x4140; prmt.b32 b, $4, 0, 0x4342; "
        "lop3.b32 $0, a, 0x000f000f, 0x43084308, 0x6a; lop3.b32 $1, b, 0x000f000f, 0x43084308, 0x6a; "
        "shr.b32 a, a, 4; shr.b32 b, b, 4; "
        "lop3.b32 $2, a, 0x000f000f, 0x43084308, 0x6a; lop3.b32 $3, b, 0x000f000f, 0x43084308, 0x6a; }",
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
def _product(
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
):
    # The weights are the left operand, so that the tensor core's long side is theirs.
    STORED: tl.constexpr = OUT // 2 if PACKED else OUT
    part = tl.program_id(1)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    lane = tl.arange(0, TOKENS)[None, :]
    token = tl.program_id(2) * TOKENS + lane
    steps = tl.cdiv(IN, COLUMNS)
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
    safe_row = tl.minimum(row, STORED - 1)
    if GATED:
        # A tile takes rows of the gate and of the up projection in turn.
        safe_row = safe_row // 2 + safe_row % 2 * (OUT // 2)
        row = safe_row
        divisor = 1.0 if gated_scale is None else tl.load(gated_scale)
    # Everything that the end needs is asked for now, so that its latency hides behind the weights.
    addend = _addend(bias, residual, row, token, live & (part == 0), OUT)
    gain = tl.full((ROWS, 1), 1.0, tl.float32)
    if PACKED:
        upper = _addend(bias, residual, row + STORED, token, live & (part == 0), OUT)
    elif scales is not None:
        gain = tl.load(scales + safe_row)
    if input_scale is not None:
        gain *= tl.load(input_scale)

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for tile in range(part, steps, PARTS):
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        source = values + safe_row.to(tl.int64) * IN + column[None, :]
        if IN % COLUMNS == 0:
            inputs = tl.load(x + column[:, None], token < tokens, 0.0)
            block = tl.load(source)
        else:
            inputs = tl.load(x + column[:, None], (token < tokens) & (column[:, None] < IN), 0.0)
            block = tl.load(source, column[None, :] < IN, 0.0)
        if PACKED:
            low, high = _nibbles(block)
            group = scales + tile * OUT + safe_row
            total += tl.dot(low.to(inputs.dtype), inputs, input_precision="ieee") * tl.load(group)
            upper += tl.dot(high.to(inputs.dtype), inputs, input_precision="ieee") * tl.load(group + STORED)
        else:
            total += tl.dot(block.to(inputs.dtype), inputs, input_precision="ieee")

    total = total * gain + addend
    if GATED:
        gate, up = tl.split(tl.reshape(tl.trans(total), (TOKENS, ROWS // 2, 2)))
        inner = gate * tl.sigmoid(gate) * up / divisor
        if gated_scale is not None:
            inner = tl.clamp(inner, -448.0, 448.0, tl.PropagateNan.ALL)
        pair = (tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2))[None, :]
        line = tl.trans(token)
        tl.store(out + line * (OUT // 2) + pair, inner.to(out.dtype.element_ty), (line < tokens) & (pair < OUT // 2))
    else:
        target = out + (part * tokens + token) * OUT + row
        tl.store(target, total, live)
        if PACKED:
            tl.store(target + STORED, upper, live)
