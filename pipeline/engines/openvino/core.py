"""The process's one `openvino.Core`."""

from functools import cache
from typing import Any

import openvino as ov


@cache
def core() -> Any:
    """Each Core gives its thread a stack for signal handlers, and puts the earlier one back when it is freed.

    If two are freed in the order of their making, that stack is gone, and the next signal crashes the process.
    """
    return ov.Core()  # noqa: TID251
