"""The units of a `Decoder`. Q, K and V are one product, and so are gate and up."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.aoti.attention import attend, attention_settings
from pipeline.engines.aoti.linears import can_fuse_gate, fused_gate, fused_operand, pack, project
from pipeline.engines.aoti.plan import LayerInputs, Setup, Unit, Weights
from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Attention, Block, Decoder, Norm, Stack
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
        self.checkpoint = checkpoint
        self.decoder = checkpoint.model.described()
        self.dtype = dtype
        attention = self.decoder.blocks[0].mixer  # this engine takes no uneven blocks
        self.kv_heads = attention.kv_heads
        self.head_dim = attention.head_dim

    def layer(self, index: int) -> Unit:
        block = self.decoder.blocks[index]
        attention = block.mixer
        kv_scales = self.checkpoint.kv_scales(attention.module)
        tensors = {"attention": attention_settings(attention.scale, attention.window, kv_scales)}
        for role, projections in _products(block).items():
            linear = self.checkpoint.linear(projections)
            tensors |= pack(role, linear.rows(_qkv_order(attention)) if role == "qkv" else linear, self.dtype)
        tensors |= self._norm("attn_norm", block.mixer_norm) | self._norm("mlp_norm", block.ffn_norm)
        for name, norm in (("q_norm", attention.q_norm), ("k_norm", attention.k_norm)):
            if norm:
                tensors[f"{name}.weight"] = self.checkpoint.norm(norm)[0][_channel_order(attention)]
        kind = f"{block.mixer_norm.kind} {block.ffn.activation}"
        return Unit(kind=kind, function=partial(_layer, block), tensors=tensors)

    def head(self) -> Unit:
        norm = self.decoder.final_norm
        tensors = self._norm("final_norm", norm) | pack("head", self.checkpoint.head(), self.dtype)
        return Unit(kind=norm.kind, function=partial(_head, norm), tensors=tensors)

    def entry(self) -> Weights:
        """See `runner.Entry`."""
        decoder = self.decoder
        tensors = {} if decoder.tied else pack("embed", self.checkpoint.embedding(), self.dtype)
        if decoder.positions:
            tensors["positions"] = self.checkpoint.module(decoder.positions).dequantize()
        if decoder.ropes:
            (rope,) = decoder.ropes
            unrotated = (self.head_dim - rope.dims) // 2
            tensors["frequencies"] = torch.tensor(rope.frequencies + [0.0] * unrotated, dtype=torch.float64)
            tensors["magnitudes"] = torch.tensor([rope.magnitude] * (rope.dims // 2) + [1.0] * unrotated)
        return tensors

    def _norm(self, name: str, norm: Norm) -> Weights:
        weight, bias = self.checkpoint.norm(norm)
        tensors = {f"{name}.weight": weight, "eps": torch.tensor(norm.eps)}
        return tensors if bias is None else tensors | {f"{name}.bias": bias}


def lora_ranks(decoder: Decoder, adapters: Sequence[Adapter]) -> dict[str, int]:
    """The room that these adapters need in each role, rounded up."""
    ranks: dict[str, int] = {}
    for block, adapter in product(decoder.blocks, adapters):
        for role, projections in _products(block).items():
            if delta := adapter.delta(projections):
                ranks[role] = max(ranks.get(role, 0), math.ceil(len(delta.a) / _RANK_STEP) * _RANK_STEP)
    return ranks


def lora_weights(decoder: Decoder, adapter: Adapter, layer: int, ranks: dict[str, int], setup: Setup) -> Weights:
    """An adapter's matrices for one layer, filled with zeros up to `ranks`."""
    block = decoder.blocks[layer]
    weights: Weights = {}
    for role, projections in _products(block).items():
        delta = adapter.delta(projections)
        rank = ranks.get(role, 0)
        if delta and len(delta.a) > rank:
            raise UnsupportedError(
                f"The adapter needs rank {len(delta.a)} in {role} of layer {layer}; the engine has room for {rank}.",
                "Add it to lora.sources and rebuild.",
            )
        if rank:
            rows, columns = projections.shape
            a, b = torch.zeros(rank, columns), torch.zeros(rows, rank)
            if delta:
                a[: len(delta.a)] = torch.tensor(delta.a)
                b[:, : len(delta.a)] = torch.tensor(delta.b)
            weights |= {f"{role}.lora_a": a, f"{role}.lora_b": b[_qkv_order(block.mixer)] if role == "qkv" else b}
    return {name: tensor.to(setup.device, setup.compute) for name, tensor in weights.items()}


def _products(block: Block) -> dict[str, Stack]:
    """The matrices that a layer multiplies by."""
    return {role: block.linears[role] for role in ("qkv", "o", _mlp_input(block), "down")}


def _mlp_input(block: Block) -> str:
    return "gate_up" if block.ffn.gate else "up"


def _channel_order(attention: Attention) -> Tensor:
    """An order of a head's channels in which every RoPE pair is (i, i + head_dim / 2).

    Queries and keys take the same order, so their products are unchanged, and one kernel serves every family.
    """
    channels = torch.arange(attention.head_dim)
    rope = attention.rope
    if rope is None:
        return channels
    rotated = channels[: rope.dims]
    unrotated = channels[rope.dims :]
    pairs = rotated.view(-1, 2).T if rope.interleaved else rotated.view(2, -1)
    return torch.cat([pairs, unrotated.view(2, len(unrotated) // 2)], 1).flatten()


def _qkv_order(attention: Attention) -> Tensor:
    heads = torch.arange(attention.inputs.shape[0]).view(-1, attention.head_dim)
    queries_and_keys = heads[: -attention.kv_heads]
    values = heads[-attention.kv_heads :]
    return torch.cat([queries_and_keys[:, _channel_order(attention)], values]).flatten()


def _normed(x: Tensor, norm: Norm, weights: Weights, name: str) -> Tensor:
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + weights["eps"]) * weights[f"{name}.weight"]
    return x + weights[f"{name}.bias"] if f"{name}.bias" in weights else x


def _enter(
    stream: Tensor, norm: Norm, name: str, role: str, weights: Weights, setup: Setup, decoding: bool
) -> tuple[Tensor, Tensor]:
    """The residual, and its norm `name` as the input of the linear layer `role`."""
    if norm.kind == "rms" and (operand := fused_operand(weights, role, setup, decoding)):
        from pipeline.engines.aoti.norm_kernel import rms_norm

        return rms_norm(stream, weights[f"{name}.weight"], weights["eps"], operand, weights.get(f"{role}.input_scale"))
    x = stream.sum(0)
    return x, _normed(x, norm, weights, name)


def _layer(block: Block, stream: Tensor, step: LayerInputs, weights: Weights, setup: Setup, decoding: bool) -> Tensor:
    linear = partial(project, weights=weights, setup=setup, decoding=decoding)
    enter = partial(_enter, weights=weights, setup=setup, decoding=decoding)
    attention = block.mixer
    x, normed = enter(stream, block.mixer_norm, "attn_norm", "qkv")
    qkv = linear(normed, name="qkv").unflatten(-1, (-1, attention.head_dim))
    if attention.q_norm or attention.k_norm:
        q, k, v = qkv.sum(0, keepdim=True).split([attention.heads, attention.kv_heads, attention.kv_heads], 3)
        q = _normed(q, attention.q_norm, weights, "q_norm") if attention.q_norm else q
        k = _normed(k, attention.k_norm, weights, "k_norm") if attention.k_norm else k
        qkv = torch.cat([q, k, v], 3)
    attended = linear(attend(qkv, step, weights["attention"], setup, decoding), name="o", residual=x)
    x, normed = enter(attended, block.ffn_norm, "mlp_norm", _mlp_input(block))
    activate = _ACTIVATIONS[block.ffn.activation]
    if not block.ffn.gate:
        inner = activate(linear(normed, name="up").sum(0))
    elif block.ffn.activation == "silu" and can_fuse_gate(weights, setup, decoding):
        inner = fused_gate(normed, weights, setup)
    else:
        gate, up = linear(normed, name="gate_up").sum(0).chunk(2, -1)
        inner = activate(gate) * up
    return linear(inner, name="down", residual=x, parts=len(stream))


def _head(norm: Norm, x: Tensor, weights: Weights, setup: Setup) -> Tensor:
    return project(_normed(x, norm, weights, "final_norm"), weights, "head", setup, True, parts=1)[0]
