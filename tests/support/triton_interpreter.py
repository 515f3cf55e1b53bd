"""What Triton's interpreter needs to run our kernels on a CPU.

It runs one block after another, so it shows nothing of their order or their speed. It runs no PTX, so a plain function
unpacks INT4 in the place of `_nibbles`.
"""

import os

import ml_dtypes
import numpy as np

from pipeline.engines.aoti.plan import Setup

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}  # the interpreter holds them as integers

if INTERPRETED:
    import triton.language as tl
    from triton.runtime import interpreter


class KernelsOnTheCpu(Setup):
    @property
    def cuda(self):
        return True


def fill_gaps(monkeypatch):
    """The interpreter truncates to bfloat16, rounds to FP8 wrongly, and multiplies bfloat16 as integers."""
    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(builder, "cast_impl", _cast)
    monkeypatch.setattr(builder, "create_fp_to_fp", _cast)
    monkeypatch.setattr(builder, "create_dot", _dot)
    monkeypatch.setattr("pipeline.engines.aoti.product_kernel._nibbles", _nibbles)


def _numbers(handle):
    narrow = _NARROW.get(handle.dtype.scalar.name)
    return handle.data.view(narrow).astype(np.float32) if narrow else handle.data


def _cast(_builder, handle, target, _rounding=None):
    held = interpreter._get_np_dtype(target)
    data = _numbers(handle).astype(_NARROW.get(target.scalar.name, held))
    return interpreter.TensorHandle(data.view(held), target.scalar)


def _dot(_builder, left, right, start, *_precision):
    product = _numbers(left).astype(np.float32) @ _numbers(right).astype(np.float32)
    return interpreter.TensorHandle(product + start.data, start.dtype.scalar)


def _nibbles(packed):
    signed = packed.to(tl.int8)
    return ((signed << 4) >> 4).to(tl.bfloat16), (signed >> 4).to(tl.bfloat16)
