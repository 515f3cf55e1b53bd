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

from pipeline.console import track
from pipeline.engines.openvino.constants import F32, Matrix, Node, floats, ints
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.lora import Adapter
from pipeline.models.rope import Rope

_END = np.iinfo(np.int64).max


def _input(name: str, shape: list[int], element_type: ov.Type) -> Node:
    node = ops.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node


def _channels(x: Node, start: int, stop: int, step: int = 1) -> Node:
    return ops.slice(x, ints([start]), ints([stop]), ints([step]), ints([3]))


class DecoderGraph:
    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], *, strict: bool) -> None:
        self.checkpoint, self.arch, self.adapters, self.strict = checkpoint, checkpoint.arch, adapters, strict
        self.ids, self.mask, self.positions = (
            _input(name, [-1, -1], ov.Type.i64) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self.beams = _input("beam_idx", [-1], ov.Type.i32)
        self.inputs = [self.ids, self.mask, self.positions, self.beams]
        self.assigns: list[Node] = []
        self.tensor_types: Counter[str] = Counter()
        self.batch = ops.gather(ops.shape_of(self.ids), ints([0]), ints(0))

    def model(self) -> ov.Model:
        arch = self.arch
        embedding = self._matrix("embed")
        x = ops.gather(embedding.decompressed(), self.ids, ints(0))  # [batch, new, hidden]
        if arch.rope is None:
            x = ops.add(x, ops.gather(self._matrix("positions").decompressed(), self.positions, ints(0)))
        angles = self._angles(arch.rope) if arch.rope else None
        masks = {window: self._attention_mask(window) for window in dict.fromkeys(arch.windows)}
        for layer in track(range(arch.layers), "Writing layers"):
            attended = self._attention(self._norm(x, "attn_norm", layer), layer, angles, masks[arch.windows[layer]])
            x = ops.add(x, attended)
            x = ops.add(x, self._mlp(self._norm(x, "mlp_norm", layer), layer))
        head = embedding if self.checkpoint.tied else self._matrix("head")
        logits = ops.matmul(self._norm(x, "final_norm"), head.decompressed(), False, True, name="head")
        logits.output(0).set_names({"logits"})
        return ov.Model([ops.result(logits)], self.assigns, self.inputs, "decoder")

    def _matrix(self, role: str) -> Matrix:
        matrix = Matrix(self.checkpoint.linear(role), strict=self.strict)
        self.tensor_types[matrix.element_type] += 1
        return matrix

    def _linear(self, x: Node, role: str, layer: int) -> Node:
        stored = self.checkpoint.linear(role, layer)
        matrix = Matrix(stored, strict=self.strict)
        self.tensor_types[matrix.element_type] += 1
        smoothed = x if stored.pre_scale is None else ops.multiply(x, floats(stored.pre_scale[None, None]))
        y = ops.matmul(smoothed, matrix.decompressed(), False, True)
        if stored.bias is not None:
            y = ops.add(y, floats(stored.bias[None, None]))
        if any(adapter.delta(self.arch, role, layer) for adapter in self.adapters):
            # Inputs of any rank, so that the runner can swap adapters.
            rows, columns = self.arch.shape(role)
            a, b = (
                _input(f"lora.{layer}.{role}.a", [-1, columns], F32),
                _input(f"lora.{layer}.{role}.b", [rows, -1], F32),
            )
            self.inputs += [a, b]
            y = ops.add(y, ops.matmul(ops.matmul(x, a, False, True), b, False, True))
        return y

    def _norm(self, x: Node, role: str, layer: int = 0, rank: int = 3) -> Node:
        weight, bias = self.checkpoint.norm(role, layer)
        shape = [1] * (rank - 1) + [-1]
        if self.arch.norm == "layer":
            x = ops.mvn(x, ints([-1]), True, self.arch.eps, "inside_sqrt")
        else:
            variance = ops.reduce_mean(ops.power(x, floats(2)), ints([-1]), True)
            x = ops.multiply(x, ops.power(ops.sqrt(ops.add(variance, floats(self.arch.eps))), floats(-1)))
        x = ops.multiply(floats(weight.reshape(shape)), x)
        return x if bias is None else ops.add(x, floats(bias.reshape(shape)))

    def _mlp(self, x: Node, layer: int) -> Node:
        activate = {
            "silu": ops.swish,
            "relu": ops.relu,
            "gelu": lambda x: ops.gelu(x, "erf"),
            "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
        }[self.arch.activation]
        up = self._linear(x, "up", layer)
        inner = ops.multiply(activate(self._linear(x, "gate", layer)), up) if self.arch.gated else activate(up)
        return self._linear(inner, "down", layer)

    def _attention(self, x: Node, layer: int, angles: tuple[Node, Node] | None, mask: Node) -> Node:
        arch = self.arch
        counts = [arch.heads, arch.kv_heads, arch.kv_heads]
        fused = ops.reshape(self._linear(x, "qkv", layer), ints([0, 0, sum(counts), arch.head_dim]), True)
        parts = dict(zip("qkv", ops.variadic_split(fused, ints(2), ints(counts)).outputs(), strict=True))
        for name, part in parts.items():
            if arch.has(f"{name}_norm"):
                part = self._norm(part, f"{name}_norm", layer, rank=4)
            part = ops.transpose(part, ints([0, 2, 1, 3]))  # [batch, heads, new, head_dim]
            parts[name] = self._rotate(part, arch.rope, *angles) if arch.rope and angles and name != "v" else part
        keys, values = self._cached(parts["k"], f"key.{layer}"), self._cached(parts["v"], f"value.{layer}")
        scale = floats(arch.attention_scales[layer])
        mixed = ops.scaled_dot_product_attention(parts["q"], keys, values, mask, scale, causal=False)
        merged = ops.reshape(ops.transpose(mixed, ints([0, 2, 1, 3])), ints([0, 0, arch.heads * arch.head_dim]), True)
        return self._linear(merged, "o", layer)

    def _cached(self, new: Node, name: str) -> Node:
        """Append to a state, and return all of it as [batch, heads, total, head_dim]."""
        arch, info = self.arch, VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, arch.kv_heads, -1, arch.head_dim]), F32
        info.variable_id = name
        variable = Variable(info)
        empty = ops.broadcast(floats(0), ops.concat([self.batch, ints([arch.kv_heads, 0, arch.head_dim])], 0))
        whole = ops.concat([ops.gather(ops.read_value(empty, variable), self.beams, ints(0)), new], 2)
        self.assigns.append(ops.assign(whole, variable))
        if arch.kv_heads == arch.heads:
            return whole
        repeats = ints([1, 1, arch.heads // arch.kv_heads, 1, 1])
        repeated = ops.broadcast(ops.unsqueeze(whole, ints(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, ints([0, arch.heads, -1, arch.head_dim]), True)

    def _angles(self, rope: Rope) -> tuple[Node, Node]:
        """cos and sin as [batch, 1, new, dims]."""
        frequencies = np.repeat(rope.frequencies, 2) if rope.interleaved else np.tile(rope.frequencies, 2)
        angles = ops.multiply(ops.unsqueeze(ops.convert(self.positions, F32), ints([1, 3])), floats(frequencies))
        magnitude = floats(rope.magnitude)
        return ops.multiply(ops.cos(angles), magnitude), ops.multiply(ops.sin(angles), magnitude)

    def _rotate(self, x: Node, rope: Rope, cos: Node, sin: Node) -> Node:
        partial = rope.dims < self.arch.head_dim
        turning = _channels(x, 0, rope.dims) if partial else x
        if rope.interleaved:
            swapped = ops.gather(turning, ints([channel ^ 1 for channel in range(rope.dims)]), ints(3))
            quarter_turned = ops.multiply(swapped, floats([-1, 1] * (rope.dims // 2)))
        else:
            first, second = _channels(turning, 0, rope.dims // 2), _channels(turning, rope.dims // 2, _END)
            quarter_turned = ops.concat([ops.multiply(second, floats(-1)), first], -1)
        turned = ops.add(ops.multiply(turning, cos), ops.multiply(quarter_turned, sin))
        return ops.concat([turned, _channels(x, rope.dims, _END)], -1) if partial else turned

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
