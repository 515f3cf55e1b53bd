"""Triton attention that reads only the live part of the cache. See `attention.attend` for the layouts."""

# Triton reads annotations, so its kernels carry only its own.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import wrap_triton

from pipeline.engines.aoti.hints import prefetch, start_next, wait
from pipeline.engines.aoti.plan import LayerInputs, Setup

_TYPES = {"float32": 0, "float16": 1, "bfloat16": 2}  # Inductor cannot pass a Triton type as a constant
_MOST_SPLITS = 16


def attend_one(
    qkv: Tensor,
    step: LayerInputs,
    settings: Tensor,
    setup: Setup,
    softcap: float,
    sinks: Tensor | None,
    operand_type: torch.dtype | None,
    operand_scale: Tensor | None,
) -> Tensor:
    """One new token in each row. A row's past is split among several blocks, whose results are merged by weight."""
    parts, rows, _, _, dim = qkv.shape
    kv_heads = setup.cache_shape[2]
    heads = qkv.shape[3] - 2 * kv_heads
    blocks = 256 if setup.fp8_cache else 384  # more read a long past sooner, and take longer to merge
    splits = max(2, min(blocks // kv_heads, _MOST_SPLITS))
    mixed = qkv.new_empty(splits, rows, heads, dim)
    log_weights = qkv.new_empty(splits, rows, heads, 1)
    wrap_triton(_attend_one_overlapped)[splits, kv_heads, rows](
        *(qkv, step.cache, step.slots, step.positions, step.rotation, settings, mixed, log_weights, rows),
        *_constants(heads, setup, softcap),
        *(parts, splits, 1 << (heads // kv_heads - 1).bit_length()),
        num_warps=4,
        num_stages=2,
    )
    merged = qkv.new_empty((rows, 1, heads * dim), dtype=operand_type or torch.float32)
    wrap_triton(_merge_overlapped)[heads, rows](
        *(mixed, log_weights, sinks, operand_scale, merged, rows),
        *(heads, dim, _tile(dim), splits),
        num_warps=max(1, min(4, _tile(dim) // 32)),
    )
    return merged


def attend_several(
    qkv: Tensor, step: LayerInputs, settings: Tensor, setup: Setup, softcap: float, sinks: Tensor | None
) -> Tensor:
    """Consecutive tokens of one row."""
    _, _, new, _, dim = qkv.shape
    kv_heads = setup.cache_shape[2]
    heads = qkv.shape[3] - 2 * kv_heads
    constants = _constants(heads, setup, softcap)
    mixed = qkv.new_empty(1, new, heads * dim)
    inputs = (qkv, step.cache, step.slots, step.positions, step.rotation, settings)
    queries = 32
    wrap_triton(_store)[new, kv_heads](*inputs, *constants[:6], num_warps=1)
    wrap_triton(_attend_several)[(new + queries - 1) // queries, heads](
        *inputs, sinks, mixed, new, *constants, queries, num_warps=4, num_stages=2
    )
    return mixed


def _tile(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _constants(heads: int, setup: Setup, softcap: float) -> tuple[int | float, ...]:
    _, slots, kv_heads, length, dim = setup.cache_shape
    keys = max(16, min(64, 16384 // (_tile(dim) * setup.compute.itemsize)))
    return heads, kv_heads, dim, _tile(dim), slots, length, keys, _TYPES[setup.dtype], float(softcap)


@triton.jit
def _summed(source, stride, mask, PARTS: tl.constexpr):
    total = tl.load(source, mask, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(source + part * stride, mask, 0.0)
    return total


@triton.jit
def _rotated(head, rotation, channel, stride, mask, DIM: tl.constexpr, PARTS: tl.constexpr):
    """The channels of the heads that start at `head`, after RoPE."""
    first = channel < DIM // 2
    own = _summed(head + channel, stride, mask, PARTS)
    partner = _summed(head + (channel + DIM // 2) % DIM, stride, mask, PARTS)
    cos = tl.load(rotation + channel % (DIM // 2))
    sin = tl.load(rotation + DIM // 2 + channel % (DIM // 2))
    return own * cos + partner * tl.where(first, -sin, sin)


@triton.jit
def _as_stored(x, target):
    if target.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x, -448.0, 448.0, tl.PropagateNan.ALL)
    return x.to(target.dtype.element_ty)


@triton.jit
def _as_computed(x, TYPE: tl.constexpr):
    if TYPE == 1:
        x = x.to(tl.float16)
    elif TYPE == 2:
        x = x.to(tl.bfloat16)
    return x


@triton.jit
def _widened(cached, query):
    if cached.dtype == tl.float8e4nv and query.dtype == tl.bfloat16:
        cached = cached.to(tl.float32)  # the direct conversion takes a far slower instruction
    return cached.to(query.dtype)


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP != 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
    return scores


@triton.jit
def _absorb(
    query,
    keys,
    values,
    start,
    stop,
    position,
    window,
    scale,
    peak,
    weight,
    mixed,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    """Fold the cached tokens from `start` to `stop` into a running softmax. `position` is [queries or 1, 1]."""
    channel = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        token = first + tl.arange(0, KEYS)
        offsets = token[:, None] * DIM + channel
        mask = (token[:, None] < stop) & (channel < DIM)
        key, value = tl.load(keys + offsets, mask, 0.0), tl.load(values + offsets, mask, 0.0)
        scores = _capped(tl.dot(query, tl.trans(_widened(key, query)), input_precision="ieee") * scale, SOFTCAP)
        distance = position - token[None, :]
        scores = tl.where((token[None, :] < stop) & (distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        probs = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        weight = weight * decay + tl.sum(probs, 1)
        mixed = tl.dot(probs.to(query.dtype), _widened(value, query), mixed * decay[:, None], input_precision="ieee")
        peak = higher
    return peak, weight, mixed


@triton.jit
def _attend_one_overlapped(
    qkv,
    cache,
    slots,
    positions,
    rotation,
    settings,
    out,
    log_weights,
    rows,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    LENGTH: tl.constexpr,
    KEYS: tl.constexpr,
    TYPE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
):
    """The last split stores the new token and attends to it. The others share the past, so none waits for another."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    start_next()
    split = tl.program_id(0)
    kv_head = tl.program_id(1)
    row = tl.program_id(2)
    slot = tl.load(slots + row)
    position = tl.load(positions + row).to(tl.int32)
    window = tl.load(settings + 1).to(tl.int32)
    key_scale = tl.load(settings + 2)
    value_scale = tl.load(settings + 3)
    scale = tl.load(settings) * key_scale
    keys = cache + (slot * KV_HEADS + kv_head) * LENGTH * DIM
    values = cache + ((slot + SLOTS) * KV_HEADS + kv_head) * LENGTH * DIM
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.cdiv(position - oldest, SPLITS - 1)
    start = oldest + split * share
    stop = tl.minimum(start + share, position)
    member = tl.arange(0, QUERIES)
    channel = tl.arange(0, CHANNELS)[None, :]
    if start < stop:
        LINE: tl.constexpr = 512 // cache.dtype.element_ty.primitive_bitwidth  # elements in 64 bytes
        lines = tl.minimum(start * DIM + tl.arange(0, 256) * LINE, stop * DIM - 1)
        prefetch(keys + lines)
        prefetch(values + lines)
    wait()
    head = kv_head * GROUP + member
    live = (member[:, None] < GROUP) & (channel < DIM)
    source = qkv + row * WIDTH
    angles = rotation + row * DIM
    query = _rotated(source + head[:, None] * DIM, angles, channel, rows * WIDTH, live, DIM, PARTS)
    if TYPE == 2 and cache.dtype.element_ty == tl.float8e4nv:
        # FP8 becomes float16 in one instruction, and bfloat16 in four.
        query = tl.clamp(query, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    else:
        query = _as_computed(query, TYPE)

    peak = tl.full((QUERIES,), -1e30, tl.float32)
    weight = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, CHANNELS), tl.float32)
    if split == SPLITS - 1:
        key = _rotated(source + (HEADS + kv_head) * DIM, angles, channel, rows * WIDTH, channel < DIM, DIM, PARTS)
        value = _summed(source + (HEADS + KV_HEADS + kv_head) * DIM + channel, rows * WIDTH, channel < DIM, PARTS)
        new_key = _as_stored(key / key_scale, cache)
        new_value = _as_stored(value / value_scale, cache)
        tl.store(keys + position * DIM + channel, new_key, channel < DIM)
        tl.store(values + position * DIM + channel, new_value, channel < DIM)
        peak = _capped(tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * scale, SOFTCAP)
        weight += 1
        mixed += new_value.to(tl.float32)
    else:
        here = position + tl.zeros((1, 1), tl.int32)
        peak, weight, mixed = _absorb(
            query, keys, values, start, stop, here, window, scale, peak, weight, mixed, DIM, KEYS, SOFTCAP
        )
    weight = tl.maximum(weight, 1e-30)
    index = (split * rows + row) * HEADS + head
    tl.store(out + index[:, None] * DIM + channel, mixed * (value_scale / weight)[:, None], live)
    tl.store(log_weights + index, peak + tl.log(weight), member < GROUP)


@triton.jit
def _merge_overlapped(
    mixed,
    log_weights,
    sinks,
    scale,
    out,
    rows,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    start_next()
    head = tl.program_id(0)
    place = tl.program_id(1) * HEADS + head
    channel = tl.arange(0, CHANNELS)
    divisor = 1.0 if scale is None else tl.load(scale)
    sink = float("-inf") if sinks is None else tl.load(sinks + head)
    wait()
    peak = tl.full((CHANNELS,), -1e30, tl.float32)
    weight = tl.zeros((CHANNELS,), tl.float32)
    merged = tl.zeros((CHANNELS,), tl.float32)
    for split in tl.static_range(SPLITS):
        index = split * rows * HEADS + place
        log_weight = tl.load(log_weights + index)
        higher = tl.maximum(peak, log_weight)
        decay = tl.exp(peak - higher)
        share = tl.exp(log_weight - higher)
        weight = weight * decay + share
        merged = merged * decay + share * tl.load(mixed + index * DIM + channel, channel < DIM, 0.0)
        peak = higher
    merged /= (weight + tl.exp(sink - peak)) * divisor
    tl.store(out + place * DIM + channel, _as_stored(merged, out), channel < DIM)


@triton.jit
def _store(
    qkv,
    cache,
    slots,
    positions,
    rotation,
    settings,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    LENGTH: tl.constexpr,
):
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    channel = tl.arange(0, CHANNELS)
    slot = tl.load(slots)
    position = tl.load(positions + token)
    live = channel < DIM
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + HEADS + kv_head) * DIM
    key = _rotated(source, rotation + token * DIM, channel, 0, live, DIM, 1) / tl.load(settings + 2)
    value = tl.load(source + KV_HEADS * DIM + channel, live, 0.0) / tl.load(settings + 3)
    place = cache + (kv_head * LENGTH + position) * DIM + channel
    tl.store(place + slot * KV_HEADS * LENGTH * DIM, _as_stored(key, cache), live)
    tl.store(place + (slot + SLOTS) * KV_HEADS * LENGTH * DIM, _as_stored(value, cache), live)


@triton.jit
def _attend_several(
    qkv,
    cache,
    slots,
    positions,
    rotation,
    settings,
    sinks,
    out,
    tokens,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    LENGTH: tl.constexpr,
    KEYS: tl.constexpr,
    TYPE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
):
    first = tl.program_id(0) * QUERIES
    head = tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    slot = tl.load(slots)
    past = tl.load(positions).to(tl.int32)
    window = tl.load(settings + 1).to(tl.int32)
    scale = tl.load(settings) * tl.load(settings + 2)
    wanted = first + tl.arange(0, QUERIES)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    token = tl.minimum(wanted, tokens - 1).to(tl.int32)
    live = (wanted < tokens) & (channel < DIM)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    peak, weight, mixed = _absorb(
        _as_computed(_rotated(source, rotation + token * DIM, channel, 0, live, DIM, 1), TYPE),
        cache + (slot * KV_HEADS + kv_head) * LENGTH * DIM,
        cache + ((slot + SLOTS) * KV_HEADS + kv_head) * LENGTH * DIM,
        tl.maximum(past + first + 1 - window, 0),
        past + tl.minimum(first + QUERIES, tokens).to(tl.int32),
        past + token,
        window,
        scale,
        tl.full((QUERIES,), -1e30, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES, CHANNELS), tl.float32),
        DIM,
        KEYS,
        SOFTCAP,
    )
    if sinks is not None:
        weight += tl.exp(tl.load(sinks + head) - peak)
    tl.store(out + (token * HEADS + head) * DIM + channel, mixed * (tl.load(settings + 3) / weight)[:, None], live)
