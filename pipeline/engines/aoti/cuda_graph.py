"""A decode step as a CUDA graph that can start before it is asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.engines.aoti.overlap import overlap_kernels

_STREAK = 4  # steps that must continue greedily before the next is started on a guess


class StepGraph:
    """Runs `step` from int64 [4, rows] (ids, slots, positions, positions for RoPE) to float32 logits.

    The GPU would idle while the caller picks a token. So the graph ends by writing the inputs of a greedy next step,
    and while the caller keeps asking for just that, it is queued at once. A wrong guess has written only past the
    end of its rows. It costs one step, and ends the guessing until `restart`.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], inputs: list[list[int]], pool: Any, room: int) -> None:
        rows = len(inputs[0])
        self._room = room
        # A program expects each input to start on a 16-byte boundary.
        self._inputs = torch.zeros(4, rows + rows % 2, dtype=torch.int64, device="cuda")
        given = self._inputs[:, :rows].copy_(torch.tensor(inputs))
        # A plain run loads the kernels, which a capture cannot. The first replay writes the same keys again.
        logits = step(given).cpu()
        self._results = [(logits.pin_memory(), self._inputs.cpu().pin_memory(), torch.cuda.Event()) for _ in range(2)]
        self._graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self._graph, pool=pool):
            self._logits = step(given)
            torch.argmax(self._logits, -1, out=given[0])
            self._inputs[2:].add_(1)
        self.early_kernels = overlap_kernels(self._graph)
        self._graph.instantiate()
        self.restart()

    def restart(self) -> None:
        """Call this whenever anything but `run` has changed the cache."""
        self._guess: list[list[int]] | None = None
        self._streak = 0
        self._queued = False
        self._missed = False

    def run(self, inputs: list[list[int]]) -> np.ndarray:
        """The logits stay valid until the next call."""
        rows = len(inputs[0])
        hit = inputs == self._guess
        self._missed |= self._guess is not None and not hit
        self._streak += hit
        if not (hit and self._queued):
            self._inputs[:, :rows].copy_(torch.tensor(inputs))
            self._launch()
        logits, guess, done = self._results[0]
        self._queued = self._streak >= _STREAK and not self._missed and max(inputs[2]) + 1 < self._room
        if self._queued:
            self._launch()
        done.synchronize()
        self._guess = guess.numpy()[:, :rows].tolist()
        return logits.numpy()

    def _launch(self) -> None:
        self._results.reverse()
        logits, guess, done = self._results[0]
        self._graph.replay()
        logits.copy_(self._logits, non_blocking=True)
        guess.copy_(self._inputs, non_blocking=True)
        done.record()
