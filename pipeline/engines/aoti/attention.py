"""Causal attention through the cache."""

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engines.aoti.linears import to_fp8
from pipeline.engines.aoti.plan import LayerInputs, Setup

_NO_WINDOW = 1 << 24  # exact in float32


def attention_settings(scale: float, window: int | None, kv_scales: tuple[Tensor, Tensor] | None) -> Tensor:
    """Numbers that differ between layers are a tensor, so that they need no program of their own."""
    return torch.tensor([scale, window or _NO_WINDOW, *map(float, kv_scales or (1, 1))])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of channels (i, i + head_dim / 2)."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attend(
    qkv: Tensor,
    step: LayerInputs,
    settings: Tensor,
    setup: Setup,
    decoding: bool,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    operand_type: torch.dtype | None = None,
    operand_scale: Tensor | None = None,
) -> Tensor:
    """Apply RoPE, write keys and values to the cache, and attend.

    `qkv` is float32 [parts, rows, new, heads + 2 * kv_heads, head_dim]. Returns float32 [rows, new, heads * head_dim].
    The cache holds keys and values divided by their scales. `sinks` has a score for each head. A decode step on a GPU
    can return `operand_type` instead, which is FP8 if there is an `operand_scale`.
    """
    if setup.cuda:
        from pipeline.engines.aoti.attention_kernels import attend_one, attend_several

        arguments = (qkv.contiguous(), step, settings, setup, softcap, sinks)
        return attend_one(*arguments, operand_type, operand_scale) if decoding else attend_several(*arguments)
    kv_heads = setup.cache_shape[2]
    scale, window, key_scale, value_scale = settings.unbind()
    query, key, value = qkv.sum(0).split([qkv.shape[3] - 2 * kv_heads, kv_heads, kv_heads], 2)
    cos, sin = step.rotation[:, :, None].unbind(3)
    new = torch.stack([rotate(key, cos, sin) / key_scale, value / value_scale])
    if setup.fp8_cache:
        new = to_fp8(new)
    plane = torch.arange(2)[:, None, None, None]
    slot = step.slots[:, None, None]
    head = torch.arange(kv_heads)
    step.cache[plane, slot, head, step.positions[..., None]] = new.to(setup.compute)

    # Past a row's end the cache may hold anything, even NaN, so shorter rows read their last token again.
    seen = torch.minimum(step.span, step.positions[:, -1:])[:, None]
    keys, values = (step.cache[index][slot, head[:, None], seen].float() for index in range(2))
    query = (rotate(query, cos, sin) * (scale * key_scale)).transpose(1, 2)  # [rows, heads, new, head_dim]
    distance = step.positions[:, None, :, None] - step.span
    mask = torch.where((distance >= 0) & (distance < window), 0.0, -torch.inf)
    if softcap or sinks is not None:
        keys, values = (part.repeat_interleave(query.shape[1] // kv_heads, 1) for part in (keys, values))
        scores = query @ keys.mT
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + mask
        log_total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            log_total = torch.logaddexp(log_total, sinks[:, None, None])
        mixed = (scores - log_total).exp() @ values
    else:
        mixed = functional.scaled_dot_product_attention(query, keys, values, mask, scale=1.0, enable_gqa=True)
    return (mixed * value_scale).transpose(1, 2).flatten(2)
