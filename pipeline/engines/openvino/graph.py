"""A stateful decoder graph, written from the checkpoint with the opset API.

Its inputs are those that OpenVINO's own tools expect: `input_ids`, `attention_mask`, `position_ids` and `beam_idx`.
Norms, RoPE and attention follow the node patterns that the CPU plugin fuses; an unfused graph runs at half the speed.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.console import track
from pipeline.engines.openvino.constants import F32, Matrix, Node, floats, ints
from pipeline.models.decoder import Attention, Mlp, Norm, Rope
from pipeline.models.lora import Adapter

Angles = dict[Rope, tuple[Node, Node]]  # the cosines and sines of each RoPE
_END = np.iinfo(np.int64).max


def _input(name: str, shape: list[int], element_type: ov.Type) -> Node:
    node = ops.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node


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


class DecoderGraph:
    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], *, strict: bool) -> None:
        self.checkpoint = checkpoint
        self.decoder = checkpoint.model.described()
        self.adapters = adapters
        self.strict = strict
        self.ids, self.mask, self.positions = (
            _input(name, [-1, -1], ov.Type.i64) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self.beams = _input("beam_idx", [-1], ov.Type.i32)
        self.inputs = [self.ids, self.mask, self.positions, self.beams]
        self.assigns: list[Node] = []
        self.tensor_types: Counter[str] = Counter()
        self.batch = ops.gather(ops.shape_of(self.ids), ints([0]), ints(0))

    def model(self) -> ov.Model:
        decoder = self.decoder
        embedding = self._matrix(self.checkpoint.embedding())
        x = ops.gather(embedding.decompressed(), self.ids, ints(0))  # [batch, new, hidden]
        if decoder.positions:
            table = self._matrix(self.checkpoint.module(decoder.positions))
            x = ops.add(x, ops.gather(table.decompressed(), self.positions, ints(0)))
        angles = {rope: self._angles(rope) for rope in decoder.ropes}
        windows = dict.fromkeys(block.mixer.window for block in decoder.blocks)
        masks = {window: self._attention_mask(window) for window in windows}
        for layer in track(range(decoder.layers), "Writing layers"):
            block = decoder.blocks[layer]
            mask = masks[block.mixer.window]
            x = ops.add(x, self._attention(self._norm(x, block.mixer_norm), block.mixer, layer, angles, mask))
            x = ops.add(x, self._mlp(self._norm(x, block.ffn_norm), block.ffn, layer))
        head = embedding if decoder.tied else self._matrix(self.checkpoint.head())
        logits = ops.matmul(self._norm(x, decoder.final_norm), head.decompressed(), False, True, name="head")
        logits.output(0).set_names({"logits"})
        return ov.Model([ops.result(logits)], self.assigns, self.inputs, "decoder")

    def _matrix(self, stored: Linear) -> Matrix:
        matrix = Matrix(stored, strict=self.strict)
        self.tensor_types[matrix.element_type] += 1
        return matrix

    def _linear(self, x: Node, role: str, layer: int) -> Node:
        projections = self.decoder.blocks[layer].linears[role]
        stored = self.checkpoint.linear(projections)
        matrix = self._matrix(stored)
        smoothed = x if stored.pre_scale is None else ops.multiply(x, floats(stored.pre_scale[None, None]))
        y = ops.matmul(smoothed, matrix.decompressed(), False, True)
        if stored.bias is not None:
            y = ops.add(y, floats(stored.bias[None, None]))
        if any(adapter.delta(projections) for adapter in self.adapters):
            # Inputs of any rank, so that the runner can swap adapters.
            rows, columns = projections.shape
            a = _input(f"lora.{layer}.{role}.a", [-1, columns], F32)
            b = _input(f"lora.{layer}.{role}.b", [rows, -1], F32)
            self.inputs += [a, b]
            y = ops.add(y, ops.matmul(ops.matmul(x, a, False, True), b, False, True))
        return y

    def _norm(self, x: Node, norm: Norm, rank: int = 3) -> Node:
        weight, bias = self.checkpoint.norm(norm)
        shape = [1] * (rank - 1) + [-1]
        if norm.kind == "layer":
            x = ops.mvn(x, ints([-1]), True, norm.eps, "inside_sqrt")
        else:
            variance = ops.reduce_mean(ops.power(x, floats(2)), ints([-1]), True)
            x = ops.multiply(x, ops.power(ops.sqrt(ops.add(variance, floats(norm.eps))), floats(-1)))
        x = ops.multiply(floats(weight.reshape(shape)), x)
        return x if bias is None else ops.add(x, floats(bias.reshape(shape)))

    def _mlp(self, x: Node, mlp: Mlp, layer: int) -> Node:
        activate = {
            "silu": ops.swish,
            "relu": ops.relu,
            "gelu": lambda x: ops.gelu(x, "erf"),
            "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
        }[mlp.activation]
        up = self._linear(x, "up", layer)
        inner = ops.multiply(activate(self._linear(x, "gate", layer)), up) if mlp.gate else activate(up)
        return self._linear(inner, "down", layer)

    def _attention(self, x: Node, attention: Attention, layer: int, angles: Angles, mask: Node) -> Node:
        counts = [attention.heads, attention.kv_heads, attention.kv_heads]
        fused = ops.reshape(self._linear(x, "qkv", layer), ints([0, 0, sum(counts), attention.head_dim]), True)
        q, k, v = ops.variadic_split(fused, ints(2), ints(counts)).outputs()

        def by_head(part: Node, norm: Norm | None = None, rope: Rope | None = None) -> Node:
            """[batch, heads, new, head_dim]"""
            if norm:
                part = self._norm(part, norm, rank=4)
            part = ops.transpose(part, ints([0, 2, 1, 3]))
            return _rotate(part, rope, attention.head_dim, *angles[rope]) if rope else part

        q = by_head(q, attention.q_norm, attention.rope)
        k = by_head(k, attention.k_norm, attention.rope)
        v = by_head(v)
        keys = self._cached(k, attention, f"key.{layer}")
        values = self._cached(v, attention, f"value.{layer}")
        attended = ops.scaled_dot_product_attention(q, keys, values, mask, floats(attention.scale), causal=False)
        merged = ops.reshape(ops.transpose(attended, ints([0, 2, 1, 3])), ints([0, 0, attention.o.columns]), True)
        return self._linear(merged, "o", layer)

    def _cached(self, new: Node, attention: Attention, name: str) -> Node:
        """Append to a state, and return all of it as [batch, heads, total, head_dim]."""
        heads = attention.heads
        kv_heads = attention.kv_heads
        head_dim = attention.head_dim
        info = VariableInfo()
        info.data_shape = ov.PartialShape([-1, kv_heads, -1, head_dim])
        info.data_type = F32
        info.variable_id = name
        variable = Variable(info)
        empty = ops.broadcast(floats(0), ops.concat([self.batch, ints([kv_heads, 0, head_dim])], 0))
        whole = ops.concat([ops.gather(ops.read_value(empty, variable), self.beams, ints(0)), new], 2)
        self.assigns.append(ops.assign(whole, variable))
        if kv_heads == heads:
            return whole
        repeats = ints([1, 1, heads // kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(whole, ints(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, ints([0, heads, -1, head_dim]), True)

    def _angles(self, rope: Rope) -> tuple[Node, Node]:
        """cos and sin as [batch, 1, new, dims]."""
        frequencies = np.repeat(rope.frequencies, 2) if rope.interleaved else np.tile(rope.frequencies, 2)
        angles = ops.multiply(ops.unsqueeze(ops.convert(self.positions, F32), ints([1, 3])), floats(frequencies))
        magnitude = floats(rope.magnitude)
        return ops.multiply(ops.cos(angles), magnitude), ops.multiply(ops.sin(angles), magnitude)

    def _attention_mask(self, window: int | None) -> Node:
        """[batch, 1, new, total], added to the scores. Padding is on the left, so slots differ as positions do."""
        total, new = (ops.gather(ops.shape_of(node), ints(1), ints(0)) for node in (self.mask, self.ids))
        keys = ops.range(ints(0), total, ints(1), "i64")
        queries = ops.range(ops.subtract(total, new), total, ints(1), "i64")
        distance = ops.subtract(ops.unsqueeze(queries, ints([0, 1, 3])), ops.unsqueeze(keys, ints([0, 1, 2])))
        real = ops.unsqueeze(ops.not_equal(self.mask, ints(0)), ints([1, 2]))
        visible = ops.logical_and(real, ops.greater_equal(distance, ints(0)))
        if window:
            visible = ops.logical_and(visible, ops.less(distance, ints(window)))
        return ops.select(visible, floats(0), floats(-1e30))
