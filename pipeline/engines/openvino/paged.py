"""Runs the IR with OpenVINO's PagedAttention, as OpenVINO GenAI does. Rows are packed end to end, with no padding.

Its kernel prefills a long prompt about three times as fast as that of the stateful graph.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from pipeline.engines.jobs import OpenJob
from pipeline.engines.openvino.compiled import CompiledStepper, rotate_back, score_only_wanted
from pipeline.engines.openvino.engine import Options
from pipeline.engines.openvino.pages import Pages
from pipeline.runtime.runner import BASE

_KEY_CACHE_INPUT = 3  # of a PagedAttention node
_WINDOW_INPUT = 10


class PagedStepper(CompiledStepper):
    def __init__(self, job: OpenJob[Options]) -> None:
        super().__init__(job)
        caches = [port for port in self.compiled.inputs if "_cache." in port.any_name]
        self._pages = Pages({port.any_name: _page_layout(port) for port in caches})
        self._bound_size = 0
        self.start(1)

    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        self._pages.start(rows)
        self._choose(adapter)

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        return self._infer(tokens, [end - 1 for end in accumulate(map(len, tokens))])

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        return self._infer([tokens], range(len(tokens)))

    def finish_scoring(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        return self._infer(tokens, range(sum(map(len, tokens))))

    def reorder(self, parents: Sequence[int]) -> None:
        self._pages.reorder(parents)

    def evict(self, keep: int, drop: int) -> None:
        if not self.evicts:
            super().evict(keep, drop)
        ropes = {f"key_cache.{layer}": block.mixer.rope for layer, block in enumerate(self._decoder.blocks)}
        kept = {name: np.delete(self._pages.read(name), slice(keep, keep + drop), 1) for name in self._pages.tensors}
        for name, rope in ropes.items():
            if rope:
                rotate_back(kept[name][:, keep:], rope, drop)
        self._pages.rewrite(kept)

    def _rewrite(self, model: Any) -> None:
        paged_attention_transformation(model)
        # In the IR of release 0.1, the transformation finds no sliding window.
        for node in model.get_ops():
            if node.get_type_name().startswith("PagedAttention"):
                layer = int(node.input_value(_KEY_CACHE_INPUT).any_name.rpartition(".")[2])
                window = self._decoder.blocks[layer].mixer.window or 0
                node.input(_WINDOW_INPUT).replace_source_output(ops.constant(np.int32(window)).output(0))
        score_only_wanted(model, axis=0)

    def _infer(self, tokens: Sequence[Sequence[int]], wanted: Sequence[int]) -> np.ndarray:
        """[wanted, vocab], where `wanted` counts through the new tokens of all rows."""
        pages = self._pages
        past = [pages.reserve(row, len(new)) for row, new in enumerate(tokens)]
        if self._bound_size != pages.size:
            for name, tensor in pages.tensors.items():
                kind = self.compiled.input(name).element_type
                self._request.set_tensor(name, ov.Tensor(tensor.view(kind.to_dtype()), ov.Shape(tensor.shape), kind))
            self._bound_size = pages.size
        inputs: dict[str, np.ndarray] = {
            "input_ids": np.fromiter(chain(*tokens), np.int64),
            "position_ids": np.fromiter(chain(*map(range, past, pages.lengths)), np.int64),
            "past_lens": np.array(past, np.int32),
            "subsequence_begins": _offsets(tokens),
            "block_indices": np.fromiter(chain(*pages.tables), np.int32),
            "block_indices_begins": _offsets(pages.tables),
            "max_context_len": np.array(max(pages.lengths), np.int32),
            "wanted": np.array(wanted, np.int32),
        }
        return self._run(inputs)[:, 0]


def _page_layout(port: Any) -> tuple[list[int], np.dtype]:
    shape = [size.get_length() for size in list(port.partial_shape)[1:]]
    if port.element_type != ov.Type.bf16:
        return shape, port.element_type.to_dtype()
    import ml_dtypes  # it takes half a second

    return shape, np.dtype(ml_dtypes.bfloat16)  # OpenVINO would hand it to NumPy as if it were float16


def _offsets(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.fromiter(accumulate(map(len, rows), initial=0), np.int32)
