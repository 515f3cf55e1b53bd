"""What the two ways to run the IR share: compiling it, feeding it adapters, and moving cached keys."""

from abc import abstractmethod
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.engines.jobs import OpenJob, load_adapters
from pipeline.engines.openvino.core import KERNELS_KEPT, core
from pipeline.engines.openvino.engine import MODEL_FILE, Options
from pipeline.errors import UnsupportedError
from pipeline.models.lora import Adapter
from pipeline.models.pieces import Rope
from pipeline.runtime.runner import BASE
from pipeline.runtime.stepping import Stepper


class CompiledStepper(Stepper):
    _request: Any

    def __init__(self, job: OpenJob[Options]) -> None:
        self._decoder = job.manifest.model.described()
        self.eviction_obstacle = self._decoder.eviction_obstacle
        model = core().read_model(job.folder / MODEL_FILE)
        self._rewrite(model)
        slots = [port.any_name for port in model.inputs if port.any_name.startswith("lora.")]
        adapters = load_adapters(job.folder, self._decoder, job.adapters)
        self._adapters = {uid: self._lora_inputs(slots, one) for uid, one in enumerate([Adapter({}), *adapters], BASE)}
        # A thread that is pinned to a core has to wait whenever anything else runs there.
        properties = job.manifest.details["properties"] | {"ENABLE_CPU_PINNING": "NO"}
        properties["CPU_RUNTIME_CACHE_CAPACITY"] = KERNELS_KEPT
        if threads := job.options.thread_limit():
            properties["INFERENCE_NUM_THREADS"] = threads
        self.compiled = core().compile_model(model, "CPU", properties)
        self.threads = int(self.compiled.get_property("INFERENCE_NUM_THREADS"))
        self._new_request()

    def close(self) -> None:
        self._request = self.compiled = None

    def _new_request(self) -> None:
        self._request = self.compiled.create_infer_request()
        self._adapter: int | None = None
        self._inputs: dict[str, np.ndarray] = {}  # the request reads these very arrays

    @abstractmethod
    def _rewrite(self, model: Any) -> None:
        """Change the graph in memory, before it is compiled. The file stays a standard IR."""

    def _choose(self, adapter: int) -> None:
        if adapter != self._adapter:
            for name, matrix in self._adapters[adapter].items():
                self._request.set_tensor(name, ov.Tensor(matrix, shared_memory=True))
            self._adapter = adapter

    def _run(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        """Binding a tensor costs far more than filling it, and most steps have the shapes of the one before."""
        for name, array in inputs.items():
            if name in self._inputs and self._inputs[name].shape == array.shape:
                self._inputs[name][...] = array
            else:
                self._inputs[name] = array.copy()
                self._request.set_tensor(name, ov.Tensor(self._inputs[name], shared_memory=True))
        return self._request.infer(share_outputs=True)[0]

    def _lora_inputs(self, slots: list[str], adapter: Adapter) -> dict[str, np.ndarray]:
        """A matrix for each of the graph's LoRA inputs; zeros of rank 1 where the adapter has none."""
        inputs = {}
        unused = set(adapter.deltas)
        for layer, block in enumerate(self._decoder.blocks):
            for role, projections in block.linears.items():
                name = f"lora.{layer}.{role}"
                if f"{name}.a" in slots:
                    delta = adapter.delta(projections)
                    rows, columns = projections.shape
                    inputs[f"{name}.a"] = delta.a if delta else np.zeros((1, columns), np.float32)
                    inputs[f"{name}.b"] = delta.b if delta else np.zeros((rows, 1), np.float32)
                    unused -= set(projections.modules)
        if unused:
            raise UnsupportedError(
                f"The adapter changes {min(unused)}, which no built adapter did.", "Add it to lora.sources and rebuild."
            )
        return {name: np.ascontiguousarray(matrix) for name, matrix in inputs.items()}


def score_only_wanted(model: Any, axis: int) -> None:
    """Add the input `wanted`: the indices, along the axis of the tokens, to which the output head is limited."""
    head = model.get_results()[0].input_value(0).get_node()
    while head.get_type_name() != "MatMul":  # past a gain or a soft cap on the logits
        head = head.input_value(0).get_node()
    wanted = ops.parameter([-1], ov.Type.i32, name="wanted")
    wanted.output(0).set_names({"wanted"})
    head.input(0).replace_source_output(ops.gather(head.input_value(0), wanted, np.int64(axis)).output(0))
    model.add_parameters([wanted])
    model.validate_nodes_and_infer_types()


def rotate_back(keys: np.ndarray, rope: Rope, positions: int) -> None:
    """Keys are cached after RoPE, so moving them means rotating them. In place, on float32 [..., head_dim]."""
    angles = -positions * np.array(rope.frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    half = rope.dims // 2
    pairs = (
        (slice(0, rope.dims, 2), slice(1, rope.dims, 2)) if rope.interleaved else (slice(half), slice(half, rope.dims))
    )
    first, second = keys[..., pairs[0]], keys[..., pairs[1]]
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
