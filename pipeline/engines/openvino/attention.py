"""Attention in the graph. RoPE, the cache and the product follow the node patterns that the CPU plugin fuses."""

from functools import cache

import numpy as np
import openvino.opset13 as ops
from openvino.utils.node_factory import NodeFactory

from pipeline.engines.openvino.constants import F32, Node, floats, ints, reshaped, soft_cap, split, swap_axes
from pipeline.engines.openvino.writer import Writer
from pipeline.models.mixers import Attending, Attention, LatentAttention, SharedAttention
from pipeline.models.pieces import Rope

_END = np.iinfo(np.int64).max


def _channels(x: Node, start: int, stop: int, step: int = 1) -> Node:
    return ops.slice(x, ints([start]), ints([stop]), ints([step]), ints([3]))


def _rotate(x: Node, rope: Rope, head_dim: int, cos: Node, sin: Node) -> Node:
    partial = rope.dims < head_dim
    rotary = _channels(x, 0, rope.dims) if partial else x
    if rope.interleaved:
        swapped = ops.gather(rotary, ints([channel ^ 1 for channel in range(rope.dims)]), ints(3))
        perpendicular = ops.multiply(swapped, floats([-1, 1] * (rope.dims // 2)))
    else:
        first, second = _channels(rotary, 0, rope.dims // 2), _channels(rotary, rope.dims // 2, _END)
        perpendicular = ops.concat([ops.multiply(second, floats(-1)), first], -1)
    rotated = ops.add(ops.multiply(rotary, cos), ops.multiply(perpendicular, sin))
    return ops.concat([rotated, _channels(x, rope.dims, _END)], -1) if partial else rotated


class AttentionWriter:
    """Between its methods, queries, keys and values are [batch, new, heads, size]."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.angles = cache(self._angles)
        self.masks = cache(self._attention_mask)
        self.caches: dict[int, tuple[Node, Node]] = {}  # all keys and values of each layer

    def write(self, x: Node, attention: Attending, layer: int) -> Node:
        writer = self.writer
        gate = None
        if isinstance(attention, SharedAttention):
            q = reshaped(writer.linear(x, "q", layer), 0, 0, attention.heads, attention.head_dim)
            q = writer.norm(q, attention.q_norm, rank=4)
            keys, values = self.caches[attention.source]
        else:
            if isinstance(attention, LatentAttention):
                q, k, v = self._from_latent(x, attention, layer)
            else:
                assert isinstance(attention, Attention)
                q, k, v, gate = self._projected(x, attention, layer)
            keys = self._cached(self._by_head(k, attention), attention, attention.head_dim, f"key.{layer}")
            values = self._cached(swap_axes(v), attention, attention.value_dim, f"value.{layer}")
            self.caches[layer] = keys, values
        attended = self._attend(self._tempered(self._by_head(q, attention), attention), keys, values, attention)
        merged = reshaped(swap_axes(attended), 0, 0, attention.o.columns)
        if gate is not None:
            merged = ops.multiply(merged, ops.sigmoid(reshaped(gate, 0, 0, attention.o.columns)))
        return writer.linear(merged, "o", layer)

    def _projected(self, x: Node, attention: Attention, layer: int) -> tuple[Node, Node, Node, Node | None]:
        """Queries, keys, values, and the gate if there is one."""
        writer = self.writer
        dim = attention.head_dim
        counts = [attention.q.rows // dim, attention.kv_heads, attention.kv_heads]
        q, k, v = split(reshaped(writer.linear(x, "qkv", layer), 0, 0, sum(counts), dim), 2, *counts)
        gate = None
        if attention.gated:
            q, gate = split(reshaped(q, 0, 0, attention.heads, 2 * dim), 3, dim, dim)
        if attention.norms_span_heads:
            q = reshaped(writer.norm(reshaped(q, 0, 0, attention.q.rows), attention.q_norm), 0, 0, counts[0], dim)
            k = reshaped(writer.norm(reshaped(k, 0, 0, attention.k.rows), attention.k_norm), 0, 0, counts[1], dim)
        else:
            q = writer.norm(q, attention.q_norm, rank=4)
            k = writer.norm(k, attention.k_norm, rank=4)
        return q, k, writer.norm(v, attention.v_norm, rank=4), gate

    def _from_latent(self, x: Node, attention: LatentAttention, layer: int) -> tuple[Node, Node, Node]:
        """The rotated channels of a head are put first, where all other attention has them."""
        writer = self.writer
        heads = attention.heads
        rotated = attention.rotated_dim
        plain = attention.head_dim - rotated
        source = writer.norm(writer.linear(x, "q_a", layer), attention.q_a_norm) if attention.q_a else x
        q = reshaped(writer.linear(source, "q", layer), 0, 0, heads, attention.head_dim)
        q_plain, q_rotated = split(q, 3, plain, rotated)
        latent, k_rotated = split(writer.linear(x, "kv_a", layer), 2, attention.kv_b.columns, rotated)
        expanded = writer.linear(writer.norm(latent, attention.kv_a_norm), "kv_b", layer)
        k_plain, v = split(reshaped(expanded, 0, 0, heads, plain + attention.value_dim), 3, plain, attention.value_dim)
        k_rotated = ops.tile(ops.unsqueeze(k_rotated, ints(2)), ints([1, 1, heads, 1]))
        return ops.concat([q_rotated, q_plain], 3), ops.concat([k_rotated, k_plain], 3), v

    def _by_head(self, part: Node, attention: Attending) -> Node:
        """[batch, heads, new, head_dim], after RoPE."""
        part = swap_axes(part)
        rope = attention.rope
        return _rotate(part, rope, attention.head_dim, *self.angles(rope)) if rope else part

    def _tempered(self, q: Node, attention: Attending) -> Node:
        if attention.temperature is None:
            return q
        periods = ops.convert(ops.divide(self.writer.positions, ints(attention.temperature.period)), F32)
        growth = ops.multiply(ops.log(ops.add(periods, floats(1))), floats(attention.temperature.gain))
        return ops.multiply(q, ops.unsqueeze(ops.add(growth, floats(1)), ints([1, 3])))

    def _attend(self, q: Node, keys: Node, values: Node, attention: Attending) -> Node:
        mask = self.masks(attention.window)
        scale = floats(attention.scale)
        if attention.softcap:  # the fused operation has no place for it
            scores = soft_cap(ops.multiply(ops.matmul(q, keys, False, True), scale), attention.softcap)
            return ops.matmul(ops.softmax(ops.add(scores, mask), -1), values, False, False)
        inputs = [q, keys, values, mask, scale]
        if attention.sinks:
            inputs.append(self.writer.tensor(attention.tensors["sinks"], 1, -1, 1, 1))
        # The opset's own function for this node does not offer its sixth input.
        return NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})

    def _cached(self, new: Node, attention: Attending, size: int, name: str) -> Node:
        """Append to a state, and return all of it as [batch, heads, total, size]."""
        heads = attention.heads
        kv_heads = attention.kv_heads
        past, keep = self.writer.state(name, [kv_heads, -1, size])
        whole = ops.concat([past, new], 2)
        keep(whole)
        if kv_heads == heads:
            return whole
        repeats = ints([1, 1, heads // kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(whole, ints(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return reshaped(repeated, 0, heads, -1, size)

    def _angles(self, rope: Rope) -> tuple[Node, Node]:
        """cos and sin as [batch, 1, new, dims]."""
        frequencies = np.repeat(rope.frequencies, 2) if rope.interleaved else np.tile(rope.frequencies, 2)
        angles = ops.multiply(ops.unsqueeze(ops.convert(self.writer.positions, F32), ints([1, 3])), floats(frequencies))
        magnitude = floats(rope.magnitude)
        return ops.multiply(ops.cos(angles), magnitude), ops.multiply(ops.sin(angles), magnitude)

    def _attention_mask(self, window: int | None) -> Node:
        """[batch, 1, new, total], added to the scores. Padding is on the left, so slots differ as positions do."""
        total, new = (ops.gather(ops.shape_of(node), ints(1), ints(0)) for node in (self.writer.mask, self.writer.ids))
        keys = ops.range(ints(0), total, ints(1), "i64")
        queries = ops.range(ops.subtract(total, new), total, ints(1), "i64")
        queries = ops.unsqueeze(queries, ints([0, 1, 3]))
        keys = ops.unsqueeze(keys, ints([0, 1, 2]))
        real = ops.unsqueeze(ops.not_equal(self.writer.mask, ints(0)), ints([1, 2]))
        if window:
            return _window_mask(queries, keys, real, total, window)
        return _additive(ops.logical_and(real, ops.greater_equal(ops.subtract(queries, keys), ints(0))))


def _window_mask(queries: Node, keys: Node, real: Node, total: Node, window: int) -> Node:
    """Paged attention drops the mask, and finds the window only in these very nodes, idle ones included."""

    def all_of(first: Node, second: Node) -> Node:
        return ops.bitwise_and(ops.bitwise_and(ops.constant(np.True_), first), second)

    recent = ops.greater(keys, ops.add(queries, ints(-window)))
    visible = all_of(all_of(recent, ops.less_equal(keys, queries)), real)
    mask = _additive(ops.broadcast(visible, ints([1, 1, 1, 1]), broadcast_spec="BIDIRECTIONAL"))
    return ops.slice(mask, ints([0]), ops.unsqueeze(total, ints([0])), ints([1]), ints([3]))


def _additive(visible: Node) -> Node:
    return ops.select(visible, floats(0), floats(-1e30))
