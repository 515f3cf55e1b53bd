"""The blocks of a described family. Q, K and V are one product, and so are gate and up."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engines.aoti.attention import attend, attention_settings
from pipeline.engines.aoti.linears import can_fuse_gate, fused_gate, fused_operand, pack, project
from pipeline.engines.aoti.plan import Block, Setup, Step, Weights
from pipeline.errors import UnsupportedError
from pipeline.models.architecture import Architecture
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.lora import Adapter

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_RANK_STEP = 16


class DescribedModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.checkpoint, self.arch, self.dtype = checkpoint, checkpoint.arch, dtype
        self.kv_heads, self.head_dim = self.arch.kv_heads, self.arch.head_dim

    def layer(self, index: int) -> Block:
        arch, checkpoint = self.arch, self.checkpoint
        kv_scales = checkpoint.kv_scales(arch.module("o", index).rpartition(".")[0])
        tensors = {"attention": attention_settings(arch.attention_scales[index], arch.windows[index], kv_scales)}
        for role in _roles(arch):
            linear = checkpoint.linear(role, index)
            tensors |= pack(role, linear.rows(_qkv_order(arch)) if role == "qkv" else linear, self.dtype)
        tensors |= self._norm("attn_norm", index) | self._norm("mlp_norm", index)
        for role in filter(arch.has, ("q_norm", "k_norm")):
            tensors[f"{role}.weight"] = checkpoint.norm(role, index)[0][_channel_order(arch)]
        return Block(kind=f"{arch.norm} {arch.activation}", function=partial(_layer, arch), tensors=tensors)

    def head(self) -> Block:
        tensors = self._norm("final_norm") | pack("head", self.checkpoint.linear("head"), self.dtype)
        return Block(kind=self.arch.norm, function=partial(_head, self.arch), tensors=tensors)

    def entry(self) -> Weights:
        """See `runner.Entry`."""
        arch = self.arch
        tensors = {} if self.checkpoint.tied else pack("embed", self.checkpoint.linear("embed"), self.dtype)
        if arch.rope is None:
            return tensors | {"positions": self.checkpoint.linear("positions").dequantize()}
        still = (arch.head_dim - arch.rope.dims) // 2
        return tensors | {
            "frequencies": torch.tensor(arch.rope.frequencies + [0.0] * still, dtype=torch.float64),
            "magnitudes": torch.tensor([arch.rope.magnitude] * (arch.rope.dims // 2) + [1.0] * still),
        }

    def _norm(self, role: str, layer: int = 0) -> Weights:
        weight, bias = self.checkpoint.norm(role, layer)
        tensors = {f"{role}.weight": weight, "eps": torch.tensor(self.arch.eps)}
        return tensors if bias is None else tensors | {f"{role}.bias": bias}


def lora_ranks(arch: Architecture, adapters: Sequence[Adapter]) -> dict[str, int]:
    """The room that these adapters need in each role, rounded up."""
    ranks = {}
    for role in _roles(arch):
        deltas = (adapter.delta(arch, role, layer) for adapter in adapters for layer in range(arch.layers))
        if rank := max((len(delta.a) for delta in deltas if delta), default=0):
            ranks[role] = -(-rank // _RANK_STEP) * _RANK_STEP
    return ranks


def lora_weights(arch: Architecture, adapter: Adapter, layer: int, ranks: dict[str, int], setup: Setup) -> Weights:
    """An adapter's matrices for one layer, filled with zeros up to `ranks`."""
    weights: Weights = {}
    for role in _roles(arch):
        delta, rank = adapter.delta(arch, role, layer), ranks.get(role, 0)
        if delta and len(delta.a) > rank:
            raise UnsupportedError(
                f"The adapter needs rank {len(delta.a)} in {role} of layer {layer}; the engine has room for {rank}.",
                "Add it to lora.sources and rebuild.",
            )
        if rank:
            rows, columns = arch.shape(role)
            a, b = torch.zeros(rank, columns), torch.zeros(rows, rank)
            if delta:
                a[: len(delta.a)], b[:, : len(delta.a)] = torch.tensor(delta.a), torch.tensor(delta.b)
            weights |= {f"{role}.lora_a": a, f"{role}.lora_b": b[_qkv_order(arch)] if role == "qkv" else b}
    return {name: tensor.to(setup.device, setup.compute) for name, tensor in weights.items()}


def _roles(arch: Architecture) -> tuple[str, ...]:
    return "qkv", "o", "gate_up" if arch.gated else "up", "down"


def _channel_order(arch: Architecture) -> Tensor:
    """An order of a head's channels in which every RoPE pair is (i, i + head_dim / 2).

    Queries and keys take the same order, so their products are unchanged, and one kernel serves every family.
    """
    channels = torch.arange(arch.head_dim)
    if arch.rope is None:
        return channels
    turning, still = channels[: arch.rope.dims], channels[arch.rope.dims :]
    pairs = turning.view(-1, 2).T if arch.rope.interleaved else turning.view(2, -1)
    return torch.cat([pairs, still.view(2, len(still) // 2)], 1).flatten()


def _qkv_order(arch: Architecture) -> Tensor:
    rows = torch.arange(arch.shape("qkv")[0]).view(-1, arch.head_dim)
    return torch.cat([rows[: -arch.kv_heads, _channel_order(arch)], rows[-arch.kv_heads :]]).flatten()


def _normed(arch: Architecture, x: Tensor, weights: Weights, role: str) -> Tensor:
    if arch.norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + weights["eps"]) * weights[f"{role}.weight"]
    return x + weights[f"{role}.bias"] if f"{role}.bias" in weights else x


def _enter(
    arch: Architecture, stream: Tensor, weights: Weights, role: str, name: str, setup: Setup, decoding: bool
) -> tuple[Tensor, Tensor]:
    """The residual, and its norm `role` as the input of the linear layer `name`."""
    if arch.norm == "rms" and (operand := fused_operand(weights, name, setup, decoding)):
        from pipeline.engines.aoti.norm_kernel import rms_norm

        return rms_norm(stream, weights[f"{role}.weight"], weights["eps"], operand, weights.get(f"{name}.input_scale"))
    x = stream.sum(0)
    return x, _normed(arch, x, weights, role)


def _layer(arch: Architecture, stream: Tensor, step: Step, weights: Weights, setup: Setup, decoding: bool) -> Tensor:
    linear = partial(project, weights=weights, setup=setup, decoding=decoding)
    x, normed = _enter(arch, stream, weights, "attn_norm", "qkv", setup, decoding)
    qkv = linear(normed, name="qkv").unflatten(-1, (-1, arch.head_dim))
    if arch.has("q_norm"):
        query, key, value = qkv.sum(0, keepdim=True).split([arch.heads, arch.kv_heads, arch.kv_heads], 3)
        qkv = torch.cat([_normed(arch, query, weights, "q_norm"), _normed(arch, key, weights, "k_norm"), value], 3)
    attended = linear(attend(qkv, step, weights["attention"], setup, decoding), name="o", residual=x)
    x, normed = _enter(arch, attended, weights, "mlp_norm", _roles(arch)[2], setup, decoding)
    activate = _ACTIVATIONS[arch.activation]
    if not arch.gated:
        inner = activate(linear(normed, name="up").sum(0))
    elif arch.activation == "silu" and can_fuse_gate(weights, setup, decoding):
        inner = fused_gate(normed, weights, setup)
    else:
        gate, up = linear(normed, name="gate_up").sum(0).chunk(2, -1)
        inner = activate(gate) * up
    return linear(inner, name="down", residual=x, parts=len(stream))


def _head(arch: Architecture, x: Tensor, weights: Weights, setup: Setup) -> Tensor:
    return project(_normed(arch, x, weights, "final_norm"), weights, "head", setup, True, parts=1)[0]
