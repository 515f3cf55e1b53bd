"""Lets a kernel start while the one before it still runs, so that it can ask for its weights in the meantime.

This is CUDA's programmatic dependent launch, of sm_90 and later. AOTInductor launches every kernel plainly, so the
edges of the captured graph are changed instead. A kernel takes part by the end of its name. It must then call
`hints.wait` in every block, before it writes anything or reads what another such kernel has written.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_void_p
from typing import Any

import torch

_MARK = b"_overlapped"
_OLDEST_SM = (9, 0)
_KERNEL_NODE = 0
_EARLY_EDGE = (1, 0, 1)  # CUgraphEdgeData: from the programmatic port, to the default one, of the programmatic type


def overlap_kernels(graph: torch.cuda.CUDAGraph) -> int:
    """Change a graph that is captured, kept and not yet instantiated. Returns how many kernels now start early."""
    driver = ctypes.CDLL("libcuda.so.1")
    # Drivers before CUDA 12.3 have no such edges.
    if torch.cuda.get_device_capability() < _OLDEST_SM or not hasattr(driver, "cuGraphAddDependencies_v2"):
        return 0
    handle = c_void_p(graph.raw_cuda_graph())
    count = c_size_t()
    _check(driver.cuGraphGetEdges(handle, None, None, byref(count)))
    sources, targets = (c_void_p * count.value)(), (c_void_p * count.value)()
    _check(driver.cuGraphGetEdges_v2(handle, sources, targets, (c_ubyte * 8 * count.value)(), byref(count)))
    marked = {node for node in {*sources, *targets} if _MARK in _kernel_name(driver, c_void_p(node))}
    edges = [edge for edge in zip(sources, targets, strict=True) if marked.issuperset(edge)]
    for source, target in edges:
        ends = (byref(c_void_p(source)), byref(c_void_p(target)))
        _check(driver.cuGraphRemoveDependencies(handle, *ends, c_size_t(1)))
        _check(driver.cuGraphAddDependencies_v2(handle, *ends, (c_ubyte * 8)(*_EARLY_EDGE), c_size_t(1)))
    return len(edges)


def _kernel_name(driver: Any, node: c_void_p) -> bytes:
    """Empty for any other node, and for a kernel that the driver cannot name."""
    kind = c_int()
    _check(driver.cuGraphNodeGetType(node, byref(kind)))
    parameters = (c_void_p * 16)()  # room for CUDA_KERNEL_NODE_PARAMS, which begins with the function
    name = c_char_p()
    if kind.value == _KERNEL_NODE and not driver.cuGraphKernelNodeGetParams_v2(node, parameters) and parameters[0]:
        driver.cuFuncGetName(byref(name), c_void_p(parameters[0]))
    return name.value or b""


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"The CUDA driver answered with error {status} while a graph's edges were changed.")
