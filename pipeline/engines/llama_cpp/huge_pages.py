"""Huge pages for the weights. Each token reads them all, and in pages of 4 kB the processor waits for addresses."""

import ctypes
import mmap
from collections.abc import Callable
from pathlib import Path

_MAPS = Path("/proc/self/maps")
_LEAST_BYTES = 1 << 24


def adviser() -> Callable[[], None]:
    """A call of the result asks Linux for huge pages in the memory that has been allocated since this one."""
    known = _large_allocations()

    def advise() -> None:
        for start, end in _large_allocations() - known:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)

    return advise


def _large_allocations() -> set[tuple[int, int]]:
    lines = (line.split() for line in _MAPS.read_bytes().splitlines()) if _MAPS.exists() else ()
    unnamed = (fields[0].split(b"-") for fields in lines if fields[1] == b"rw-p" and len(fields) == 5)
    spans = ((int(start, 16), int(end, 16)) for start, end in unnamed)
    return {(start, end) for start, end in spans if end - start >= _LEAST_BYTES}
