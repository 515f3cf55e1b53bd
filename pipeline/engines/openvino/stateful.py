"""Runs the IR as it is written: the graph keeps its own cache, and rows are padded on the left."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from pipeline.engines.jobs import OpenJob
from pipeline.engines.openvino.compiled import CompiledStepper, rotate_back, score_only_wanted
from pipeline.engines.openvino.engine import Options
from pipeline.runtime.runner import BASE


class StatefulStepper(CompiledStepper):
    def __init__(self, job: OpenJob[Options]) -> None:
        super().__init__(job)
        self.start(1)

    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        if rows > 1:
            self._new_request()  # OpenVINO 2026.4 corrupts the scales of an 8-bit cache that is reset to more rows
        self._request.reset_state()
        self._mask = np.zeros((rows, 0), np.int64)
        self._parents = np.arange(rows, dtype=np.int32)
        self._choose(adapter)

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        return self._infer(tokens, 1)[:, 0]

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        return self._infer([tokens], len(tokens))[0]

    def finish_scoring(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        """Padded on the right: a gap in the middle of a row would move its window and its recurrent state."""
        width = max(map(len, tokens))
        logits = self._infer([[*new, *[new[-1]] * (width - len(new))] for new in tokens], width)
        return np.concatenate([row[: len(new)] for row, new in zip(logits, tokens, strict=True)])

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
                rotate_back(kept[:, :, keep:], rope, drop)
            state.state = ov.Tensor(np.ascontiguousarray(kept))
        self._mask = self._mask[:, drop:]

    def _rewrite(self, model: Any) -> None:
        score_only_wanted(model, axis=1)

    def _infer(self, tokens: Sequence[Sequence[int]], tail: int) -> np.ndarray:
        """[rows, tail, vocab]"""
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
            "wanted": np.arange(width - tail, width, dtype=np.int32),
        }
        self._parents = np.arange(len(tokens), dtype=np.int32)
        return self._run(inputs)
