"""The process's one `openvino.Core`."""

import os
from functools import cache
from typing import Any

import openvino as ov

# The CPU plugin compiles kernels for each new number of tokens, and both it and oneDNN keep thousands of them. That is
# about 1.5 MB for each length of a prompt.
KERNELS_KEPT = "128"


@cache
def core() -> Any:
    """Each Core gives its thread a stack for signal handlers, and puts the earlier one back when it is freed.

    If two are freed in the order of their making, that stack is gone, and the next signal crashes the process.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", KERNELS_KEPT)
    return ov.Core()  # noqa: TID251
