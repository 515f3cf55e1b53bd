"""Small nodes, and weights as constants in the patterns that the CPU plugin keeps compressed."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch

from pipeline.checkpoints.linear import Linear
from pipeline.errors import ArtifactError

Node = Any
F32 = ov.Type.f32


def floats(values: torch.Tensor | np.ndarray | float | list[float]) -> Node:
    return ops.constant(np.asarray(values, dtype=np.float32))


def ints(values: int | list[int] | list[list[int]]) -> Node:
    return ops.constant(np.asarray(values, dtype=np.int64))


def parameter(name: str, shape: list[int], element_type: ov.Type) -> Node:
    node = ops.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node


def reshaped(x: Node, *shape: int) -> Node:
    """A 0 keeps that axis as it is."""
    return ops.reshape(x, ints(list(shape)), True)


def split(x: Node, axis: int, *sizes: int) -> list[Node]:
    return ops.variadic_split(x, ints(axis), ints(list(sizes))).outputs()


def swap_axes(x: Node, rank: int = 4) -> Node:
    """Between [batch, new, heads, ...] and [batch, heads, new, ...]."""
    return ops.transpose(x, ints([0, 2, 1, 3][:rank]))


def soft_cap(x: Node, cap: float) -> Node:
    return ops.multiply(ops.tanh(ops.multiply(x, floats(1 / cap))), floats(cap))


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """int8 values in -8..7 as OpenVINO's i4: the low nibble holds the earlier element."""
    nibbles = values.reshape(-1).view(np.uint8) & 15
    return nibbles[0::2] | (nibbles[1::2] << 4)


class Storage:
    """The values of large constants wait in files until the graph is saved. It must outlive the graph."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mapped: list[np.ndarray] = []

    def constant(self, data: np.ndarray, shape: list[int], element_type: Any) -> Node:
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            file.write(np.ascontiguousarray(data).data)
            file.flush()
            # Unlike numpy's, this mapping keeps no file open.
            self._mapped.append(torch.from_file(file.name, size=data.nbytes, dtype=torch.uint8).numpy())
        return ov.op.Constant(ov.Tensor(self._mapped[-1], ov.Shape(shape), element_type), shared_memory=True)


class Matrix:
    """One stored [out, in] matrix. It can serve as a layer's weight and as an embedding table at once.

    With `experts`, it is that many matrices one below the other, and becomes [experts, out, in].
    """

    def __init__(self, stored: Linear, storage: Storage, *, strict: bool, experts: int | None = None) -> None:
        rows, columns = stored.values.shape
        self.shape = [experts, rows // experts, columns] if experts else [rows, columns]
        self.scales: Node = None
        if stored.scales is None:
            self.values = _float_constant(stored.values.reshape(self.shape), strict, storage)
            return
        groups = stored.scales.shape[1]
        shape = [*self.shape[:-1], groups, stored.group_size] if groups > 1 else self.shape
        values = stored.values.numpy()
        if stored.kind == "int4":
            self.values = storage.constant(pack_nibbles(values), shape, ov.Type.i4)
        else:
            self.values = storage.constant(values, shape, ov.Type.i8)
        self.scales = floats(stored.scales.reshape(*shape[:-1], 1))

    @property
    def element_type(self) -> str:
        return self.values.get_element_type().get_type_name()

    def decompressed(self) -> Node:
        """float32 [out, in]. The plugin folds these nodes into the product or the lookup that uses them."""
        node = self.values
        if node.get_element_type() != F32:
            node = ops.convert(node, F32)
        if self.scales is None:
            if node is not self.values:
                node.get_rt_info()["decompression_0"] = ""
            return node
        node = ops.multiply(node, self.scales)
        return ops.reshape(node, ints(self.shape), False) if len(self.values.shape) > len(self.shape) else node


def _float_constant(values: torch.Tensor, strict: bool, storage: Storage) -> Node:
    """float16, which every CPU reads without expanding it. At strict precision, the narrowest type that is exact."""
    values = values.contiguous()
    for dtype, element_type in ((torch.float16, ov.Type.f16), (torch.bfloat16, ov.Type.bf16)):
        narrow = values.to(dtype)
        if narrow.to(values.dtype).equal(values) if strict else narrow.isfinite().all():
            return storage.constant(narrow.view(torch.int16).numpy(), list(values.shape), element_type)
        if not strict:
            raise ArtifactError("A weight is not finite in float16.", "Check the model, or set engine.dtype=float32.")
    return floats(values.float())
