"""Expands weights that were published in FP8 or MXFP4 to the floats that they stand for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import InputError

_SCALES = ("_scale_inv", "_scale")  # after the weight's own name. Both multiply it.
# These are for engines that round activations or the cache as the publisher did.
_RUN_TIME_SCALES = (".input_scale", ".input_scale_ub", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_USUAL_BLOCK = (128, 128)
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def expand_fp8(tensors: dict[str, Tensor], quantization: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """To float32. A scale may cover a tensor, a row or a block."""
    float8 = {name for name, tensor in tensors.items() if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)}
    scales = {name + suffix for name in float8 for suffix in _SCALES}
    for name, tensor in tensors.items():
        if name in float8:
            scale = next((tensors[name + suffix] for suffix in _SCALES if name + suffix in tensors), None)
            if scale is None:
                raise InputError(f"The FP8 tensor {name} has no scale.", "Fetch or save the weights again.")
            yield name, tensor.float() * _spread(name, scale.float(), tensor.shape, _block(quantization))
        elif name not in scales and not name.endswith(_RUN_TIME_SCALES):
            yield name, tensor


def _block(quantization: dict[str, Any]) -> tuple[int, ...]:
    grouped = ((group.get("weights") or {}) for group in (quantization.get("config_groups") or {}).values())
    given = [quantization.get("weight_block_size"), *(weights.get("block_structure") for weights in grouped)]
    return tuple(next(filter(None, given), _USUAL_BLOCK))


def _spread(name: str, scale: Tensor, shape: torch.Size, block: tuple[int, ...]) -> Tensor:
    """The scales, so that they broadcast to `shape`. The last block of a row or a column may be cut short."""
    if scale.ndim > len(shape):  # ModelOpt stores blocks as [rows, 1, columns, 1]
        scale = scale.reshape(scale.shape[0], -1)
    scale = scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
    for axis, size in zip((-2, -1), block, strict=True):
        if scale.shape[axis] in (1, shape[axis]):
            continue
        if scale.shape[axis] != -(-shape[axis] // size):
            raise InputError(
                f"{name} is {list(shape)}, and its scales {list(scale.shape)} are not for blocks of {list(block)}.",
                "Check weight_block_size in config.json.",
            )
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scale


def expand_mxfp4(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """To bfloat16, which holds every such number. Experts are stored as [experts, out, in / 32, 16] bytes, the low
    nibble first, with a power of two for each 32 values. transformers holds them as [experts, in, out]."""
    for name, tensor in tensors.items():
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            if f"{stem}_scales" not in tensors:
                raise InputError(f"The MXFP4 tensor {name} has no scales.", "Fetch or save the weights again.")
            yield stem, torch.stack([*map(_expand_matrix, tensor, tensors[f"{stem}_scales"])])
        elif name.removesuffix("_scales") + "_blocks" not in tensors:
            yield name, tensor


def _expand_matrix(packed: Tensor, exponents: Tensor) -> Tensor:
    values = _FP4_VALUES[torch.stack((packed & 15, packed >> 4), -1).flatten(-2).int()]
    return torch.ldexp(values, exponents.int()[..., None] - 127).flatten(1).T.bfloat16()
