"""The arithmetic of a described block. Q, K and V are one product, and so are gate and up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engines.aoti.attention import attend, rotate
from pipeline.engines.aoti.linears import can_fuse_gate, fused_gate, fused_operand, project, project_routed
from pipeline.engines.aoti.norms import normed
from pipeline.engines.aoti.plan import LayerInputs, Setup, Weights
from pipeline.engines.aoti.recurrent import delta_net, short_conv
from pipeline.engines.aoti.routing import by_pair, by_tile, choose
from pipeline.models.decoder import Block
from pipeline.models.feed_forward import Experts, Mlp
from pipeline.models.mixers import Attending, Attention, DeltaNet, LatentAttention, SharedAttention, ShortConv

EXPERTS = "experts."  # before the names of the routed experts' tensors
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def run_layer(
    block: Block, stream: Tensor, step: LayerInputs, weights: Weights, setup: Setup, decoding: bool
) -> Tensor:
    return _Layer(block, step, weights, setup, decoding).run(stream)


def paired(rotated: Tensor, plain: Tensor, *, interleaved: bool) -> Tensor:
    """The channels of a head, along the last axis, in an order in which every RoPE pair is (i, i + head_dim / 2).

    Queries and keys take the same order, so their products are unchanged, and one kernel serves every family.
    """
    first, second = (rotated[..., 0::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
    half = plain.shape[-1] // 2
    return torch.cat([first, plain[..., :half], second, plain[..., half:]], -1)


@dataclass(frozen=True)
class _Layer:
    block: Block
    step: LayerInputs
    weights: Weights
    setup: Setup
    decoding: bool

    def run(self, stream: Tensor) -> Tensor:
        block = self.block
        parts = len(stream)
        *inputs, output = block.mixer.products
        x, entered = self._enter(stream, "mixer_norm", inputs[0] if len(inputs) == 1 else None)
        stream = self._leave(x, self._mix(entered), output, "mixer_post_norm")
        if isinstance(block.ffn, Mlp):
            x, entered = self._enter(stream, "ffn_norm", block.ffn.products[0])
            stream = self._leave(x, self._inner(entered, block.ffn), "down", "ffn_post_norm", parts)
        else:
            x, entered = self._enter(stream, "ffn_norm", None)
            stream = self._added(x, self._experts(entered, block.ffn), "ffn_post_norm")
        if block.layer_input:
            assert self.step.own_input is not None
            x = stream.sum(0)
            gate = _ACTIVATIONS[block.layer_input.activation](self._linear(x, "layer_gate"))
            stream = (x + self._norm(self._linear(gate * self.step.own_input, "layer_out"), "layer_norm"))[None]
        if block.output_gain:
            stream = stream * self.weights["output_gain"]
        return stream if len(stream) == parts else functional.pad(stream, (0, 0, 0, 0, 0, 0, 0, parts - 1))

    def _parts(self, x: Tensor, role: str, residual: Tensor | None = None, parts: int | None = None) -> Tensor:
        return project(x, self.weights, role, self.setup, self.decoding, residual, parts)

    def _linear(self, x: Tensor, role: str) -> Tensor:
        return self._parts(x, role).sum(0)

    def _norm(self, x: Tensor, role: str) -> Tensor:
        return normed(x, self.block.norms.get(role), self.weights, role)

    def _enter(self, stream: Tensor, role: str, reader: str | None) -> tuple[Tensor, Tensor]:
        """The residual and its norm. If one linear layer alone is its `reader`, that may be in the layer's type."""
        weights = self.weights
        norm = self.block.norms.get(role)
        operand = reader and fused_operand(weights, reader, self.setup, self.decoding)
        if operand and norm and norm.kind == "rms":
            from pipeline.engines.aoti.norm_kernel import rms_norm

            scale = weights.get(f"{reader}.input_scale")
            return rms_norm(stream, weights[f"{role}.weight"], weights[f"{role}.eps"], operand, scale)
        x = stream.sum(0)
        return x, self._norm(x, role)

    def _leave(self, x: Tensor, inner: Tensor, role: str, post_norm: str, parts: int | None = None) -> Tensor:
        """The stream, after the last product of a mixer or an MLP has been added to the residual `x`."""
        if post_norm in self.block.norms or self.block.residual_gain != 1:
            return self._added(x, self._linear(inner, role), post_norm)
        return self._parts(inner, role, x, parts)

    def _added(self, x: Tensor, update: Tensor, post_norm: str) -> Tensor:
        return (x + self.block.residual_gain * self._norm(update, post_norm))[None]

    def _mix(self, x: Tensor) -> Tensor:
        mixer = self.block.mixer
        if isinstance(mixer, DeltaNet):
            return delta_net(x, mixer, self.step, self.weights, self._linear, self.decoding)
        if isinstance(mixer, ShortConv):
            return short_conv(x, mixer, self.step, self.weights, self._linear)
        if isinstance(mixer, LatentAttention):
            return self._latent_attention(x, mixer)
        if isinstance(mixer, SharedAttention):
            return self._shared_attention(x, mixer)
        return self._attention(x, mixer)

    def _attend(self, qkv: Tensor, attention: Attending, step: LayerInputs, *, last: bool = True) -> Tensor:
        """If this is the `last` step before the mixer's output layer, the result may be in that layer's type."""
        weights = self.weights
        reader = self.block.mixer.products[-1]
        operand = fused_operand(weights, reader, self.setup, self.decoding) if last else None
        scale = weights.get(f"{reader}.input_scale") if operand else None
        settings = (weights["attention"], self.setup, self.decoding, attention.softcap or 0, weights.get("sinks"))
        return attend(qkv, step, *settings, operand, scale)

    def _attention(self, x: Tensor, attention: Attention) -> Tensor:
        """The rows of its product are queries, keys, values, and then any gates."""
        qkv = self._parts(x, "qkv").unflatten(-1, (-1, attention.head_dim))
        if not (attention.norms or attention.gated or attention.temperature):
            return self._attend(qkv, attention, self.step)
        counts = [attention.heads, attention.kv_heads, attention.kv_heads, attention.heads if attention.gated else 0]
        q, k, v, gate = qkv.sum(0).split(counts, 2)
        if attention.norms_span_heads:
            q = self._norm(q.flatten(2), "q_norm").view_as(q)
            k = self._norm(k.flatten(2), "k_norm").view_as(k)
        else:
            q = self._norm(q, "q_norm")
            k = self._norm(k, "k_norm")
        if temperature := attention.temperature:
            q = q * (1 + temperature.gain * torch.log1p(self.step.positions // temperature.period))[..., None, None]
        qkv = torch.cat([q, k, self._norm(v, "v_norm")], 2)
        mixed = self._attend(qkv[None], attention, self.step, last=not attention.gated)
        return mixed * gate.flatten(2).sigmoid() if attention.gated else mixed

    def _shared_attention(self, x: Tensor, attention: SharedAttention) -> Tensor:
        """The new keys and values are in the cache already. They are stored again as they are, with no rotation."""
        step = self.step
        q = self._norm(self._linear(x, "q").unflatten(-1, (-1, attention.head_dim)), "q_norm")
        cos, sin = step.rotation[:, :, None].unbind(3)
        heads = torch.arange(attention.kv_heads, device=x.device)
        k, v = (
            step.cache[plane][step.slots[:, None, None], heads, step.positions[..., None]].float() for plane in range(2)
        )
        still = torch.cat([torch.ones_like(cos), torch.zeros_like(sin)], 2)
        return self._attend(torch.cat([rotate(q, cos, sin), k, v], 2)[None], attention, step._replace(rotation=still))

    def _latent_attention(self, x: Tensor, attention: LatentAttention) -> Tensor:
        """Keys and values are cached in full, padded with zeros to one size."""
        assert attention.rope
        size = self.setup.cache_shape[4]
        rotated = attention.rotated_dim
        plain = attention.head_dim - rotated
        source = self._norm(self._linear(x, "q_a"), "q_a_norm") if attention.q_a else x
        q_plain, q_rotated = self._linear(source, "q").unflatten(-1, (attention.heads, -1)).split([plain, rotated], -1)
        latent, k_rotated = self._linear(x, "kv_a").split([attention.kv_b.columns, rotated], -1)
        expanded = self._linear(self._norm(latent, "kv_a_norm"), "kv_b").unflatten(-1, (attention.heads, -1))
        k_plain, v = expanded.split([plain, attention.value_dim], -1)
        both_rotated = torch.cat([q_rotated, k_rotated[:, :, None].expand_as(q_rotated)], 2)
        both_plain = functional.pad(torch.cat([q_plain, k_plain], 2), (0, size - attention.head_dim))
        qk = paired(both_rotated, both_plain, interleaved=attention.rope.interleaved)
        qkv = torch.cat([qk, functional.pad(v, (0, size - attention.value_dim))], 2)
        mixed = self._attend(qkv[None], attention, self.step, last=False)
        return mixed.unflatten(2, (attention.heads, size))[..., : attention.value_dim].flatten(2)

    def _inner(self, x: Tensor, mlp: Mlp) -> Tensor:
        """The input of `down`."""
        activate = _ACTIVATIONS[mlp.activation]
        if not mlp.gate:
            return activate(self._linear(x, "up"))
        if mlp.activation == "silu" and can_fuse_gate(self.weights, self.setup, self.decoding):
            return fused_gate(x, self.weights, self.setup)
        gate, up = self._linear(x, "gate_up").chunk(2, -1)
        return activate(gate) * up

    def _experts(self, x: Tensor, experts: Experts) -> Tensor:
        routed = self._routed(x.flatten(0, 1), experts).view_as(x)
        if not experts.shared:
            return routed
        shared = self._linear(self._inner(x, experts.shared), "down")
        return routed + (shared * self._linear(x, "shared_gate").sigmoid() if experts.shared_gate else shared)

    def _routed(self, x: Tensor, experts: Experts) -> Tensor:
        """[tokens, hidden], and the same. The router computes in float32."""
        setup = self.setup
        weights = {
            name.removeprefix(EXPERTS): tensor for name, tensor in self.weights.items() if name.startswith(EXPERTS)
        }
        logits = (x[:, None] * weights["router"]).sum(-1) if self.decoding else x @ weights["router"].T
        if "router_bias" in weights:
            logits = logits + weights["router_bias"]
        chosen, shares = choose(logits, experts.router, self.weights.get("choice_bias"))
        routing = by_pair(chosen) if self.decoding else by_tile(chosen, experts.count)
        if experts.activation == "silu" and not experts.clamp and can_fuse_gate(weights, setup, decoding=True):
            inner = fused_gate(x, weights, setup, routing)
        else:
            inner = _gated(*project_routed(x, weights, "gate_up", setup, routing).chunk(2, -1), experts=experts)
        outputs = project_routed(inner, weights, "down", setup, replace(routing, share=1))
        return (outputs.unflatten(0, shares.shape) * shares[..., None]).sum(1)


def _gated(gate: Tensor, up: Tensor, *, experts: Experts) -> Tensor:
    clamp = experts.clamp
    if clamp is None:
        return _ACTIVATIONS[experts.activation](gate) * up
    gate = gate.clamp(max=clamp.limit)
    return gate * torch.sigmoid(clamp.slope * gate) * (up.clamp(-clamp.limit, clamp.limit) + 1)
