"""What all parts of the graph are written with: its inputs, its states, and the checkpoint's weights as nodes."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.openvino.constants import F32, Matrix, Node, Storage, floats, ints, parameter
from pipeline.memory import trim_heap
from pipeline.models.lora import Adapter
from pipeline.models.pieces import Activation, Norm

ACTIVATIONS: dict[Activation, Callable[[Node], Node]] = {
    "silu": ops.swish,
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
}


class Writer:
    def __init__(self, checkpoint: Checkpoint, adapters: Sequence[Adapter], scratch: Path, *, strict: bool) -> None:
        self._storage = Storage(scratch)
        self.checkpoint = checkpoint
        self.decoder = checkpoint.model.described()
        self.adapters = adapters
        self.strict = strict
        self.ids, self.mask, self.positions = (
            parameter(name, [-1, -1], ov.Type.i64) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self.beams = parameter("beam_idx", [-1], ov.Type.i32)
        self.inputs = [self.ids, self.mask, self.positions, self.beams]
        self.assigns: list[Node] = []
        self.tensor_types: Counter[str] = Counter()
        self.batch = ops.gather(ops.shape_of(self.ids), ints([0]), ints(0))

    def matrix(self, stored: Linear, *, experts: int | None = None, exact: bool = False) -> Matrix:
        matrix = Matrix(stored, self._storage, strict=self.strict or exact, experts=experts)
        self.tensor_types[matrix.element_type] += 1
        trim_heap()  # nodes lie between the freed buffers of unpacked weights, and keep the heap from being used again
        return matrix

    def tensor(self, name: str, *shape: int) -> Node:
        return floats(self.checkpoint.tensor(name).float().reshape(shape))

    def product(self, x: Node, stored: Linear, *, exact: bool = False) -> Node:
        """`x` is [batch, new, in]. `exact` keeps a matrix of floats as it is, even outside strict precision."""
        matrix = self.matrix(stored, exact=exact)
        smoothed = x if stored.pre_scale is None else ops.multiply(x, floats(stored.pre_scale[None, None]))
        y = ops.matmul(smoothed, matrix.decompressed(), False, True)
        return y if stored.bias is None else ops.add(y, floats(stored.bias[None, None]))

    def linear(self, x: Node, role: str, layer: int) -> Node:
        projections = self.decoder.blocks[layer].linears[role]
        y = self.product(x, self.checkpoint.linear(projections), exact=projections.parts[0].keep_float)
        if any(adapter.delta(projections) for adapter in self.adapters):
            # Inputs of any rank, so that the runner can swap adapters.
            rows, columns = projections.shape
            a = parameter(f"lora.{layer}.{role}.a", [-1, columns], F32)
            b = parameter(f"lora.{layer}.{role}.b", [rows, -1], F32)
            self.inputs += [a, b]
            y = ops.add(y, ops.matmul(ops.matmul(x, a, False, True), b, False, True))
        return y

    def norm(self, x: Node, norm: Norm | None, rank: int = 3) -> Node:
        if norm is None:
            return x
        if norm.kind == "layer":
            x = ops.mvn(x, ints([-1]), True, norm.eps, "inside_sqrt")
        else:
            variance = ops.reduce_mean(ops.power(x, floats(2)), ints([-1]), True)
            x = ops.multiply(x, ops.power(ops.sqrt(ops.add(variance, floats(norm.eps))), floats(-1)))
        if not norm.weighted:
            return x
        weight, bias = self.checkpoint.norm(norm)
        shape = [1] * (rank - 1) + [-1]
        x = ops.multiply(floats(weight.reshape(shape)), x)
        return x if bias is None else ops.add(x, floats(bias.reshape(shape)))

    def state(self, name: str, shape: list[int]) -> tuple[Node, Callable[[Node], None]]:
        """What the last call left for each row's parent, and a function that leaves a value for the next call.

        `shape` is that of one row. The state starts as zeros, with no length along an axis of -1.
        """
        info = VariableInfo()
        info.data_shape = ov.PartialShape([-1, *shape])
        info.data_type = F32
        info.variable_id = name
        variable = Variable(info)
        empty = ops.broadcast(floats(0), ops.concat([self.batch, ints([max(size, 0) for size in shape])], 0))
        past = ops.gather(ops.read_value(empty, variable), self.beams, ints(0))
        return past, lambda value: self.assigns.append(ops.assign(value, variable))
