"""Runs the OpenVINO IR on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from pipeline.engines.jobs import OpenJob, load_adapters
from pipeline.engines.openvino.engine import Options
from pipeline.errors import UnsupportedError
from pipeline.models.decoder import Rope
from pipeline.models.lora import Adapter
from pipeline.runtime.runner import BASE, Runner
from pipeline.runtime.stepping import Stepper, SteppingRunner

MODEL_FILE = "openvino_model.xml"
_PRODUCTS = ("qkv", "o", "gate", "up", "down")  # the roles that the graph multiplies by


def open_runner(job: OpenJob[Options]) -> Runner:
    return SteppingRunner(OpenVinoStepper(job), job.manifest, len(job.adapters))


class OpenVinoStepper(Stepper):
    def __init__(self, job: OpenJob[Options]) -> None:
        self._decoder = job.manifest.model.described()
        self.evicts = self._decoder.positions is None
        core = ov.Core()
        model = core.read_model(job.folder / MODEL_FILE)
        _score_only_the_tail(model)
        slots = [port.any_name for port in model.inputs if port.any_name.startswith("lora.")]
        adapters = load_adapters(job.folder, self._decoder, job.adapters)
        self._adapters = {uid: self._lora_inputs(slots, one) for uid, one in enumerate([Adapter({}), *adapters], BASE)}
        # A thread that is pinned to a core has to wait whenever anything else runs there.
        properties = job.manifest.details["properties"] | {"ENABLE_CPU_PINNING": "NO"}
        if job.options.threads != "auto":
            properties["INFERENCE_NUM_THREADS"] = job.options.threads
        self.compiled = core.compile_model(model, "CPU", properties)
        self.threads = int(self.compiled.get_property("INFERENCE_NUM_THREADS"))
        self._request = self.compiled.create_infer_request()
        self._adapter: int | None = None
        self.start(1)

    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        self._request.reset_state()
        self._mask = np.zeros((rows, 0), np.int64)
        self._parents = np.arange(rows, dtype=np.int32)
        if adapter != self._adapter:
            for name, matrix in self._adapters[adapter].items():
                self._request.set_tensor(name, ov.Tensor(matrix, shared_memory=True))
            self._adapter = adapter

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        return self._infer(tokens, 1)[:, 0]

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        return self._infer([tokens], len(tokens))[0]

    def reorder(self, parents: Sequence[int]) -> None:
        self._mask = self._mask[list(parents)]
        self._parents = self._parents[list(parents)]

    def evict(self, keep: int, drop: int) -> None:
        if not self.evicts:
            super().evict(keep, drop)
        ropes = {f"key.{layer}": block.mixer.rope for layer, block in enumerate(self._decoder.blocks)}
        for state in self._request.query_state():
            kept = np.delete(state.state.data, slice(keep, keep + drop), axis=2)
            if rope := ropes.get(state.name):
                _rotate_back(kept[:, :, keep:], rope, drop)
            state.state = ov.Tensor(np.ascontiguousarray(kept))
        self._mask = self._mask[:, drop:]

    def close(self) -> None:
        self._request = self.compiled = None

    def _infer(self, tokens: Sequence[Sequence[int]], tail: int) -> np.ndarray:
        width = max(map(len, tokens))
        ids, real = np.zeros((2, len(tokens), width), np.int64)
        for row, new in enumerate(tokens):
            ids[row, width - len(new) :] = new
            real[row, width - len(new) :] = 1
        positions = np.maximum(self._mask.sum(1, keepdims=True) + real.cumsum(1) - 1, 0)
        self._mask = np.concatenate([self._mask, real], axis=1)
        inputs = {
            "input_ids": ids,
            "attention_mask": self._mask,
            "position_ids": positions,
            "beam_idx": self._parents,
            "tail": np.array([-tail], np.int64),
        }
        for name, array in inputs.items():
            self._request.set_tensor(name, ov.Tensor(array))
        self._request.infer(share_outputs=True)
        self._parents = np.arange(len(tokens), dtype=np.int32)
        return self._request.get_output_tensor().data

    def _lora_inputs(self, slots: list[str], adapter: Adapter) -> dict[str, np.ndarray]:
        """A matrix for each of the graph's LoRA inputs; zeros of rank 1 where the adapter has none."""
        inputs = {}
        for layer, block in enumerate(self._decoder.blocks):
            for role, projections in block.linears.items():
                name = f"lora.{layer}.{role}"
                delta = adapter.delta(projections)
                rows, columns = projections.shape
                if f"{name}.a" in slots:
                    inputs[f"{name}.a"] = delta.a if delta else np.zeros((1, columns), np.float32)
                    inputs[f"{name}.b"] = delta.b if delta else np.zeros((rows, 1), np.float32)
                elif delta and role in _PRODUCTS:
                    changed = next(module for module in projections.modules if module in adapter.deltas)
                    raise UnsupportedError(
                        f"The adapter changes {changed}, which no built adapter did.",
                        "Add it to lora.sources and rebuild.",
                    )
        return {name: np.ascontiguousarray(matrix) for name, matrix in inputs.items()}


def _score_only_the_tail(model: Any) -> None:
    """Add an input that limits the output head to the last positions. The file stays a standard IR."""
    head = model.get_results()[0].input_value(0).get_node()
    tail = ops.parameter([1], ov.Type.i64, name="tail")
    tail.output(0).set_names({"tail"})
    end, step, axis = (ops.constant(np.array([value], np.int64)) for value in (np.iinfo(np.int32).max, 1, 1))
    head.input(0).replace_source_output(ops.slice(head.input_value(0), tail, end, step, axis).output(0))
    model.add_parameters([tail])
    model.validate_nodes_and_infer_types()


def _rotate_back(keys: np.ndarray, rope: Rope, positions: int) -> None:
    """Keys are cached after RoPE, so moving them means rotating them. In place, on [..., head_dim]."""
    angles = -positions * np.array(rope.frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    half = rope.dims // 2
    pairs = (
        (slice(0, rope.dims, 2), slice(1, rope.dims, 2)) if rope.interleaved else (slice(half), slice(half, rope.dims))
    )
    first, second = keys[..., pairs[0]], keys[..., pairs[1]]
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
