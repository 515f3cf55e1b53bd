"""Runs the GGUF file through llama.cpp's low-level interface, on the CPU."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.engines.jobs import LORA, OpenJob
from pipeline.engines.llama_cpp.context import CHUNK, BatchToken, Context
from pipeline.engines.llama_cpp.engine import ADAPTER_FILE, MODEL_FILE, Options
from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.engines.llama_cpp.library import Model, thread_count
from pipeline.errors import InputError, UnsupportedError
from pipeline.runtime.runner import BASE, Runner
from pipeline.runtime.stepping import Stepper, SteppingRunner


def open_runner(job: OpenJob[Options]) -> Runner:
    return SteppingRunner(LlamaStepper(job), job.manifest, len(job.adapters))


class LlamaStepper(Stepper):
    def __init__(self, job: OpenJob[Options]) -> None:
        decoder = job.manifest.model.described()
        self._window = LAYOUTS[decoder.family].window_limit(decoder)
        self.eviction_obstacle = decoder.eviction_obstacle
        if decoder.smallest_window and not self._window:
            self.eviction_obstacle = "llama.cpp has dropped the tokens that a sliding window would reach again"
        self.threads = thread_count(job.options.thread_limit())
        self._model = Model(job.folder / MODEL_FILE)
        self._adapters = {BASE: None} | dict(enumerate(_load_adapters(self._model, job)))
        self._context: Context | None = Context(self._model, job.options, job.manifest.limits, job.manifest.vocab_size)
        self._sequences = [0]  # llama.cpp's id of each row
        self._lengths = [0]  # how many tokens each row holds

    @property
    def context(self) -> Context:
        if self._context is None:
            raise InputError("This runner is closed.", "Open the engine again.")
        return self._context

    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        self.context.clear(self._adapters[adapter])
        self._sequences = list(range(rows))
        self._lengths = [0] * rows

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        return self._decode([entry for row, new in enumerate(tokens) for entry in self._append(row, new, 1)])

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        return self._decode(self._append(0, tokens, len(tokens)))

    def finish_scoring(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        return self._decode([entry for row, new in enumerate(tokens) for entry in self._append(row, new, len(new))])

    def reorder(self, parents: Sequence[int]) -> None:
        """A parent's first child takes over its sequence, and each further child gets a free one."""
        sources = [self._sequences[parent] for parent in parents]
        for dropped in set(self._sequences) - set(sources):
            self.context.remove(dropped)
        free = (sequence for sequence in range(self.context.sequences) if sequence not in sources)
        self._sequences = []
        for source in sources:
            self._sequences.append(next(free) if source in self._sequences else source)
            if self._sequences[-1] != source:
                self.context.copy(source, self._sequences[-1])
        self._lengths = [self._lengths[parent] for parent in parents]

    def evict(self, keep: int, drop: int) -> None:
        if not self.evicts:
            super().evict(keep, drop)
        self.context.remove(self._sequences[0], keep, keep + drop)
        self.context.move(self._sequences[0], keep + drop, -drop)
        self._lengths[0] -= drop

    def close(self) -> None:
        if self._context is not None:
            self._context.close()
        self._context = None
        self._model.close()

    def _append(self, row: int, tokens: Sequence[int], wanted: int) -> list[BatchToken]:
        """Entries that ask for the logits after the last `wanted` tokens."""
        start, end = self._lengths[row], self._lengths[row] + len(tokens)
        if self._window and end > self._window:
            raise UnsupportedError(
                f"A cache of {end} tokens passes the model's sliding_window, which llama.cpp ignores.",
                f"Keep at most {self._window} tokens.",
            )
        self._lengths[row] = end
        sequence = self._sequences[row]
        return [(token, position, sequence, position >= end - wanted) for position, token in enumerate(tokens, start)]

    def _decode(self, entries: list[BatchToken]) -> np.ndarray:
        # Always a copy: llama.cpp's own buffer is freed with its context, and a stale view would crash the process.
        chunks = (entries[start : start + CHUNK] for start in range(0, len(entries), CHUNK))
        parts = [self.context.decode(chunk).copy() for chunk in chunks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _load_adapters(model: Model, job: OpenJob[Options]) -> list[Any]:
    if all(folder.parent == job.folder / LORA for folder in job.adapters):
        return [model.load_adapter(folder / ADAPTER_FILE) for folder in job.adapters]
    from pipeline.engines.llama_cpp.adapters import convert_adapters  # imports torch, which nothing else here needs

    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{uid}.gguf") for uid in range(len(job.adapters))]
        convert_adapters(job.folder, job.manifest.model.described(), job.adapters, files, job.options.float_type)
        return [model.load_adapter(file) for file in files]
