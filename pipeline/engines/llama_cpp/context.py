"""A llama.cpp context whose KV cache grows with what it holds.

llama.cpp zeroes its whole cache when it makes one, and rotates all of it at every eviction. A cache for the engine's
limits would cost that memory and time in every run, so this one starts small and doubles.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from pipeline.engines.llama_cpp.engine import Options
from pipeline.engines.llama_cpp.library import Model, failure, thread_count
from pipeline.limits import Limits

CHUNK = 256  # tokens in one call; also the cells of the smallest cache that llama.cpp makes
_NO_ROOM = 1
_CACHE_TYPES = {"F32": 0, "F16": 1, "BF16": 30}  # ggml_type
# A token id, its position, its sequence, and whether the logits after it are wanted.
BatchToken = tuple[int, int, int, bool]


class Context:
    def __init__(self, model: Model, options: Options, limits: Limits, vocab_size: int) -> None:
        self.sequences = limits.max_batch_size * limits.max_beam_width
        self._model = model
        self._vocab_size = vocab_size
        self._most_cells = self.sequences * limits.max_seq_len
        self._adapter: Any = None
        params = self._params = llama_cpp.llama_context_default_params()
        params.n_batch = params.n_ubatch = CHUNK
        # One pool of cells for all sequences: a beam then shares its parent's cells, and nothing is copied.
        params.n_seq_max = self.sequences
        params.kv_unified = True
        params.n_threads = params.n_threads_batch = thread_count(options.thread_limit())
        params.type_k = params.type_v = _CACHE_TYPES[options.float_type]
        params.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if options.flash else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        params.offload_kqv = params.op_offload = False
        self._create(CHUNK)
        self._batch = llama_cpp.llama_batch_init(CHUNK, 0, 1)
        self._free_batch = weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)

    def clear(self, adapter: Any) -> None:
        """Also back to the smallest cache: where cells lie changes rounding, and no request may affect the next."""
        self._adapter = adapter
        if self.cells > CHUNK:
            self._free()
            self._create(CHUNK)
        else:
            llama_cpp.llama_memory_clear(self._memory, True)
            self._apply_adapter()

    def decode(self, entries: Sequence[BatchToken]) -> np.ndarray:
        """At most CHUNK entries. Returns float32 [wanted, vocab], valid until the next call."""
        batch = self._batch
        wanted = 0
        batch.n_tokens = len(entries)
        for index, (token, position, sequence, logits) in enumerate(entries):
            batch.token[index] = token
            batch.pos[index] = position
            batch.logits[index] = logits
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = sequence
            wanted += logits
        while (status := llama_cpp.llama_decode(self._handle, batch)) == _NO_ROOM and self.cells < self._most_cells:
            self._grow()
        if status:
            raise failure(f"decode (status {status})")
        if not wanted:
            return np.empty((0, self._vocab_size), np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), (wanted, self._vocab_size))

    def copy(self, source: int, target: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def remove(self, sequence: int, start: int = -1, stop: int = -1) -> None:
        """The tokens at these positions; by default, all."""
        llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, stop)

    def move(self, sequence: int, start: int, distance: int) -> None:
        """Add `distance` to the positions from `start` on. The next `decode` rotates their keys to match."""
        llama_cpp.llama_memory_seq_add(self._memory, sequence, start, -1, distance)

    def close(self) -> None:
        self._free()
        self._free_batch()

    def _create(self, cells: int) -> None:
        self._params.n_ctx = self.cells = cells
        handle = llama_cpp.llama_init_from_model(self._model.handle, self._params)
        if not handle:
            raise failure(f"make a cache of {cells} tokens", "Free some memory, or run smaller batches.")
        self._handle = handle
        self._free = weakref.finalize(self, _free_context, handle, self._model)
        self._memory: Any = llama_cpp.llama_get_memory(handle)
        self._apply_adapter()

    def _apply_adapter(self) -> None:
        chosen = [] if self._adapter is None else [self._adapter]
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * len(chosen))(*chosen)
        if llama_cpp.llama_set_adapters_lora(self._handle, adapters, len(chosen), (ctypes.c_float * 1)(1.0)):
            raise failure("apply the adapter")

    def _grow(self) -> None:
        """Call it only after a `decode`, which applies the rotations that `move` left pending.

        A saved state does not record pending rotations, so keys that were saved before them would stay wrong.
        """
        state = (ctypes.c_uint8 * llama_cpp.llama_state_get_size(self._handle))()
        size = llama_cpp.llama_state_get_data(self._handle, state, len(state))
        self._free()
        self._create(min(2 * self.cells, self._most_cells))
        if not size or llama_cpp.llama_state_set_data(self._handle, state, size) != size:
            raise failure("move its cache into a larger one")


def _free_context(handle: Any, model: Model) -> None:
    """Takes the model only so that the collector cannot free it first."""
    llama_cpp.llama_free(handle)
