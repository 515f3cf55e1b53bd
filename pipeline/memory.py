"""The memory that this process may use, and how it hands back what it has freed."""

import ctypes
import gc
import sys

from pipeline.containers import memory_quota

GB = 1e9
_AUTO_SHARE = 0.85  # the rest is for DVC and the system


def machine_bytes() -> float:
    """All that there is, whatever else runs now, so that a plan does not change from one run to the next."""
    import psutil

    return min(psutil.virtual_memory().total, memory_quota() or sys.maxsize)


def allowed_bytes(max_memory_gb: float | str) -> float:
    """For a value of `resources.max_memory_gb`."""
    return _AUTO_SHARE * machine_bytes() if isinstance(max_memory_gb, str) else max_memory_gb * GB


def release_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB for the process, where they still count as resident."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
