"""llama.cpp's C interface: loading, errors and ownership."""

import ctypes
import os
import weakref
from collections import Counter, deque
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

import llama_cpp
import numpy as np
import psutil

from pipeline import machine
from pipeline.engines.llama_cpp import huge_pages
from pipeline.errors import ArtifactError

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_errors: deque[str] = deque(maxlen=4)


@cache
def _start() -> Any:
    """llama.cpp gives the reason for a failure only in its log. Returns the callback, to keep it alive."""

    def keep_errors(level: int, text: bytes, _: Any) -> None:
        if level == _ERROR_LEVEL:
            _errors.append(text.decode(errors="replace").strip())

    callback = llama_cpp.llama_log_callback(keep_errors)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    return callback


def failure(action: str, remedy: str = "Check the free memory and disk, or run `dvc repro -f build`.") -> ArtifactError:
    reasons = "; ".join(_errors) or "it gave no reason"
    _errors.clear()
    return ArtifactError(f"llama.cpp could not {action}: {reasons}.", remedy)


def thread_count(limit: int | None) -> int:
    """ggml's threads spin at a barrier after every operation, so two on one core are slower than one."""
    return limit or min(machine.cores(), psutil.cpu_count(logical=False) or machine.cores())


def quantize(
    source: Path, output: Path, gguf_type: str, importance: Mapping[str, np.ndarray], threads: int, *, float_head: bool
) -> None:
    _start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{gguf_type}")
    params.nthread = threads
    if importance:
        entry = llama_cpp.llama_model_imatrix_data
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [entry(name.encode(), one.ctypes.data_as(floats), one.size) for name, one in importance.items()]
        params.imatrix = (entry * (len(entries) + 1))(*entries)  # the last, with no name, ends the list
    if float_head:
        params.output_tensor_type = params.token_embedding_type = llama_cpp.GGML_TYPE_F16
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(output), ctypes.byref(params)):
        raise failure(f"quantize to {gguf_type}", "Choose another engine.gguf_type, or check the free disk.")


def tensor_types(path: Path) -> dict[str, int]:
    """How many tensors of each type the file holds, by ggml's reader: that of `gguf` takes seconds on a vocabulary."""
    ggml = llama_cpp.llama_cpp._lib
    pointer = ctypes.c_void_p
    index = ctypes.c_int64

    class Params(ctypes.Structure):
        _fields_ = (("no_alloc", ctypes.c_bool), ("context", pointer))

    def function(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((name, ggml))

    file = function("gguf_init_from_file", pointer, ctypes.c_char_p, Params)(os.fsencode(path), Params(True, None))
    if not file:
        raise failure(f"read {path}")
    type_of = function("gguf_get_tensor_type", ctypes.c_int, pointer, index)
    types = Counter(type_of(file, tensor) for tensor in range(function("gguf_get_n_tensors", index, pointer)(file)))
    function("gguf_free", None, pointer)(file)
    name_of = function("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
    return {name_of(kind).decode().upper(): count for kind, count in sorted(types.items())}


class Model:
    """The weights and vocabulary of a GGUF file. Closing it frees its adapters too."""

    def __init__(self, path: Path, *, vocab_only: bool = False) -> None:
        _start()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        params.vocab_only = vocab_only
        # llama.cpp lays many types out anew for the processor, and a mapped file would stay resident beside that copy.
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        advise = cache(huge_pages.adviser())
        # Its first report comes when it has allocated the weights, and has not yet touched them.
        params.progress_callback = llama_cpp.llama_progress_callback(lambda *_: advise() or True)
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise failure(f"load {path}")
        self.handle = handle
        self.close = weakref.finalize(self, llama_cpp.llama_model_free, handle)
        self._vocab: Any = llama_cpp.llama_model_get_vocab(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def load_adapter(self, path: Path) -> Any:
        if not (adapter := llama_cpp.llama_adapter_lora_init(self.handle, os.fsencode(path))):
            raise failure(f"load the adapter {path}")
        return adapter

    def tokenize(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """As `Tokenizer.encode`, by llama.cpp's own tokenizer."""
        data = text.encode()
        # Given no room, it returns minus the room that it needs.
        room = -llama_cpp.llama_tokenize(self._vocab, data, len(data), None, 0, special_tokens, True)
        ids = (llama_cpp.llama_token * room)()
        llama_cpp.llama_tokenize(self._vocab, data, len(data), ids, room, special_tokens, True)
        return list(ids)

    def ends_answers(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_eog(self._vocab, token)
