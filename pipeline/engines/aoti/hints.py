"""What the Triton kernels say to the GPU about their order and their memory. See `overlap.py`."""

# Triton reads annotations, so its kernels carry only its own.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def start_next():
    """Once every block has said so or ended, the next kernel may start."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait():
    """Until all earlier kernels have ended, and what they wrote can be read."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(pointers):
    """Ask for the lines at `pointers` to be brought into the L2 cache."""
    if tl.target_info.cuda_capability_geq(9):  # elsewhere nothing waits, so there is no time to fill
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
