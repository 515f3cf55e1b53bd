"""Recurrent layers. A row's state is one vector: the convolution's last inputs, and then the delta rule's matrices.

The cache has two planes, and the state after n tokens lies in plane n % 2. So a decode step leaves what it read, and
can be run again, as `cuda_graph.py` needs.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engines.aoti.norms import normed
from pipeline.engines.aoti.plan import LayerInputs, Weights
from pipeline.models.mixers import DeltaNet, ShortConv

Product = Callable[[Tensor, str], Tensor]  # an input through the linear layer of a role


def short_conv(x: Tensor, mixer: ShortConv, step: LayerInputs, weights: Weights, linear: Product) -> Tensor:
    """The input of `conv_out`."""
    b, c, y = linear(x, "conv_in").chunk(3, -1)
    mixed, recent = _convolved(b * y, _read(step), weights["conv"])
    _write(step, recent)
    return c * (mixed + weights["conv_bias"] if "conv_bias" in weights else mixed)


def delta_net(
    x: Tensor, mixer: DeltaNet, step: LayerInputs, weights: Weights, linear: Product, decoding: bool
) -> Tensor:
    """The input of `delta_out`."""
    heads = mixer.value_heads
    keys = mixer.key_heads * mixer.key_dim
    recent, state = _read(step).split([mixer.channels * (mixer.kernel - 1), heads * mixer.key_dim * mixer.value_dim], 1)
    mixed, recent = _convolved(linear(x, "delta_qkv"), recent, weights["delta_conv"])
    q, k, v = functional.silu(mixed).split([keys, keys, mixer.o.columns], -1)
    log_decay = -weights["log_rate"].exp() * functional.softplus(linear(x, "delta_a") + weights["step_bias"])
    output, state = (_one_token if decoding else _several_tokens)(
        _unit_heads(q, mixer) * mixer.key_dim**-0.5,
        _unit_heads(k, mixer),
        v.unflatten(2, (heads, -1)).transpose(1, 2),
        log_decay.mT[..., None],
        linear(x, "delta_b").sigmoid().mT[..., None],
        state.unflatten(1, (heads, mixer.key_dim, mixer.value_dim)),
    )
    _write(step, torch.cat([recent, state.flatten(1)], 1))
    output = normed(output.transpose(1, 2), mixer.norm, weights, "delta_norm")
    return output.flatten(2) * functional.silu(linear(x, "delta_z"))


def _read(step: LayerInputs) -> Tensor:
    """[rows, size]"""
    past = step.positions[:, 0]
    return torch.where(past[:, None] > 0, step.cache[past % 2, step.slots][:, 0, 0], 0.0)


def _write(step: LayerInputs, state: Tensor) -> None:
    step.cache[(step.positions[:, -1] + 1) % 2, step.slots] = state[:, None, None]


def _convolved(x: Tensor, recent: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """`x` is [rows, new, channels]. Returns the output, and the last inputs as they are kept."""
    _, new, channels = x.shape
    taps = filters[:, 0].unbind(1)
    whole = torch.cat([recent.unflatten(1, (-1, channels)), x], 1)
    mixed = torch.stack([whole[:, age : age + new] * tap for age, tap in enumerate(taps)]).sum(0)
    return mixed, whole.narrow(1, new, len(taps) - 1).flatten(1)


def _unit_heads(x: Tensor, mixer: DeltaNet) -> Tensor:
    """Queries or keys, as [rows, value_heads, new, key_dim] of unit length."""
    x = x.unflatten(2, (mixer.key_heads, -1))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + mixer.unit_eps)
    # In the other order, torch 2.11 cannot export it for any number of tokens.
    return x.repeat_interleave(mixer.value_heads // mixer.key_heads, 2).transpose(1, 2).contiguous()


def _one_token(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule as `DeltaNet` states it. All but the state are [rows, heads, new, size]."""
    state = state * log_decay.exp()
    state = state + k.mT * (beta * (v - (k.mT * state).sum(2, keepdim=True)))
    return (q.mT * state).sum(2, keepdim=True), state


def _several_tokens(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's correction depends on those before it, so together they solve a triangular system."""
    elapsed = log_decay.double().cumsum(2)  # its differences would lose most of their digits in float32
    index = torch.arange(q.shape[2], device=q.device)
    between = torch.where(index[:, None] >= index, elapsed - elapsed.mT, -torch.inf).float().exp()
    since_start = elapsed.float().exp()
    until_end = (elapsed[:, :, -1:] - elapsed).float().exp()
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - since_start * (k @ state)), upper=False, unitriangular=True
    )
    output = since_start * (q @ state) + (between * (q @ k.mT)) @ corrections
    return output, since_start[:, :, -1:] * state + (until_end * k).mT @ corrections
