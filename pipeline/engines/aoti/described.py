"""The units of a `Decoder`: its tensors, as `layer.py` computes with them."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from pipeline.checkpoints.linear import Linear, stack
from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.aoti.attention import attention_settings
from pipeline.engines.aoti.layer import EXPERTS, paired, run_layer
from pipeline.engines.aoti.linears import pack, project
from pipeline.engines.aoti.norms import norm_weights, normed
from pipeline.engines.aoti.plan import Setup, Unit, Weights
from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Block, Decoder
from pipeline.models.feed_forward import Experts
from pipeline.models.lora import Adapter
from pipeline.models.mixers import Attending, Attention, DeltaNet, LatentAttention, SharedAttention

_RANK_STEP = 16
# Fields of a block that reach a program as tensors, or not at all. Blocks that differ only in these share one.
_NOT_COMPILED = {"module", "first_row", "bias", "scale", "window", "rope", "source", "eps", "offset"}
_NOT_COMPILED |= {"choice_bias", "output_gain"}


class DescribedModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.checkpoint = checkpoint
        self.decoder = checkpoint.model.described()
        self.dtype = dtype
        # Of the first cache. `Setup.by_layer` gives each layer its own.
        self.kv_heads, self.head_dim = next(((one.kv_heads, one.head_dim) for one in self.decoder.attentions), (1, 2))

    def layer(self, index: int) -> Unit:
        checkpoint = self.checkpoint
        block = self.decoder.blocks[index]
        mixer = block.mixer
        tensors = {role: checkpoint.tensor(name).float() for role, name in block.tensors.items()}
        for role, projections in block.products.items():
            tensors |= pack(role, checkpoint.linear(projections).rows(_row_order(block, role)), self.dtype)
        for role, norm in block.norms.items():
            tensors |= norm_weights(checkpoint, norm, role)
        if isinstance(mixer, Attending):
            tensors["attention"] = attention_settings(mixer.scale, mixer.window, checkpoint.kv_scales(mixer.module))
            for name in tensors.keys() & {"q_norm.weight", "k_norm.weight"}:
                tensors[name] = _in_pairs(tensors[name], mixer)
        if block.experts:
            tensors |= {EXPERTS + name: tensor for name, tensor in self._experts(block.experts).items()}
        rope = mixer.rope if isinstance(mixer, LatentAttention) else None  # others have their pairs in their rows
        return Unit(
            kind=f"{_compiled_fields(block.plain())} {rope and rope.interleaved}",
            function=partial(run_layer, block),
            tensors=tensors,
            decodes_apart=bool(block.experts) or isinstance(mixer, DeltaNet),
            own_input_width=block.layer_input.gate.rows if block.layer_input else 0,
        )

    def head(self) -> Unit:
        decoder = self.decoder
        tensors = norm_weights(self.checkpoint, decoder.final_norm, "final_norm")
        tensors |= pack("head", self.checkpoint.head(), self.dtype)
        kind = f"{decoder.final_norm.kind} {decoder.logit_gain} {decoder.logit_softcap}"
        return Unit(kind=kind, function=partial(_head, decoder), tensors=tensors)

    def entry(self) -> Weights:
        """See `entry.Entry`."""
        checkpoint = self.checkpoint
        decoder = self.decoder
        tensors = {} if decoder.tied else pack("embed", checkpoint.embedding(), self.dtype)
        if decoder.positions:
            tensors["positions"] = checkpoint.module(decoder.positions).dequantize()
        for name, gain in (("embed_gain", decoder.embedding_gain), ("input_gain", decoder.input_gain)):
            if gain != 1:
                tensors[name] = torch.tensor(float(gain))
        if inputs := decoder.layer_inputs:
            tensors["layer_embedding"] = checkpoint.module(inputs.embedding).values
            tensors["layer_projection"] = checkpoint.module(inputs.projection.module).dequantize()
            tensors |= norm_weights(checkpoint, inputs.norm, "layer_norm")
        return tensors

    def _experts(self, experts: Experts) -> Weights:
        router = self.checkpoint.module(experts.router.scores.module)
        tensors = {"router": router.dequantize()} | ({} if router.bias is None else {"router_bias": router.bias})
        routed = self.checkpoint.routed(experts)

        def own(linear: Linear, index: int) -> Linear:
            rows = len(linear.values) // experts.count
            return linear.rows(slice(index * rows, (index + 1) * rows))

        packed = [
            pack("gate_up", stack([own(routed["gate"], index), own(routed["up"], index)]), self.dtype)
            | pack("down", own(routed["down"], index), self.dtype)
            for index in range(experts.count)
        ]
        for name, first in packed[0].items():
            tensors[name] = first if name.endswith(".input_scale") else torch.stack([one[name] for one in packed])
        return tensors


def lora_ranks(decoder: Decoder, adapters: Sequence[Adapter]) -> dict[str, int]:
    """The room that these adapters need in each role, rounded up."""
    ranks: dict[str, int] = {}
    for block, adapter in product(decoder.blocks, adapters):
        for role, projections in block.products.items():
            if delta := adapter.delta(projections):
                ranks[role] = max(ranks.get(role, 0), math.ceil(len(delta.a) / _RANK_STEP) * _RANK_STEP)
    return ranks


def lora_weights(decoder: Decoder, adapter: Adapter, layer: int, ranks: dict[str, int], setup: Setup) -> Weights:
    """An adapter's matrices for one layer, filled with zeros up to `ranks`."""
    block = decoder.blocks[layer]
    weights: Weights = {}
    for role, projections in block.products.items():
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
            weights |= {f"{role}.lora_a": a, f"{role}.lora_b": b[_row_order(block, role)]}
    return {name: tensor.to(setup.device, setup.compute) for name, tensor in weights.items()}


def _compiled_fields(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {key: _compiled_fields(value) for key, value in fields.items() if key not in _NOT_COMPILED}


def _in_pairs(channels: Tensor, attention: Attending) -> Tensor:
    """A number for each channel of one or more heads, in the order of `paired`."""
    rope = attention.rope
    if rope is None:
        return channels
    heads = channels.reshape(-1, attention.head_dim)
    return paired(heads[:, : rope.dims], heads[:, rope.dims :], interleaved=rope.interleaved).flatten()


def _row_order(block: Block, role: str) -> Tensor | slice:
    mixer = block.mixer
    if isinstance(mixer, SharedAttention) and role == "q":
        return _in_pairs(torch.arange(mixer.q.rows), mixer)
    if not (isinstance(mixer, Attention) and role == "qkv"):
        return slice(None)
    q, k, v = torch.arange(block.linears[role].shape[0]).split([mixer.q.rows, mixer.k.rows, mixer.v.rows])
    by_head = q.view(mixer.heads, -1)
    q, gates = by_head[:, : mixer.head_dim], by_head[:, mixer.head_dim :]
    return torch.cat([_in_pairs(q.flatten(), mixer), _in_pairs(k, mixer), v, gates.flatten()])


def _head(decoder: Decoder, x: Tensor, weights: Weights, setup: Setup) -> Tensor:
    logits = project(normed(x, decoder.final_norm, weights, "final_norm"), weights, "head", setup, True, parts=1)[0]
    if decoder.logit_gain != 1:
        logits = logits * decoder.logit_gain
    softcap = decoder.logit_softcap
    return softcap * torch.tanh(logits / softcap) if softcap else logits
