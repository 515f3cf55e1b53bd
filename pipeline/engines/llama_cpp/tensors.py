"""Writes tensors to a GGUF file. Integers go into its blocks as they are."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType

from pipeline.checkpoints.linear import IQ4_NL_VALUES, Linear, two_level
from pipeline.engines.llama_cpp.engine import BLOCK
from pipeline.errors import ArtifactError

TYPES = {"int8": "Q8_0", "int6": "Q6_K", "int5": "Q5_0", "int4": "Q4_0", "iq4_nl": "IQ4_NL"}
_IQ4_NL_CODES = np.searchsorted(IQ4_NL_VALUES, np.arange(256, dtype=np.uint8).view(np.int8)).astype(np.uint8)  # by byte
_TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@contextmanager
def writing(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """Tensors wait on disk until the header is complete, so that only one is in memory at a time."""
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    with closing(writer), tempfile.SpooledTemporaryFile(dir=str(path.parent)) as writer.temp_file:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def add_floats(writer: gguf.GGUFWriter, name: str, values: torch.Tensor, float_type: str = "F32") -> None:
    writer.add_tensor(name, _float_bytes(name, values, float_type), raw_dtype=GGMLQuantizationType[float_type])


def add_linear(writer: gguf.GGUFWriter, name: str, stored: Linear, float_type: str, experts: int | None = None) -> None:
    """With `experts`, it is that many matrices one below the other."""
    rows = (experts, len(stored.values) // experts) if experts else (len(stored.values),)
    if stored.scales is None:
        add_floats(writer, f"{name}.weight", stored.values.reshape(*rows, -1), float_type)
    else:
        blocks = _q6_k(name, stored.values.numpy(), stored.scales) if stored.kind == "int6" else _blocks(name, stored)
        writer.add_tensor(
            f"{name}.weight", blocks.reshape(*rows, -1), raw_dtype=GGMLQuantizationType[TYPES[stored.kind]]
        )
    if stored.bias is not None:
        add_floats(writer, f"{name}.bias", stored.bias.reshape(rows))


def _blocks(name: str, stored: Linear) -> np.ndarray:
    """uint8 [rows, blocks, bytes]: each block's scale, and then its integers."""
    assert stored.scales is not None
    integers = stored.values.numpy().reshape(len(stored.values), -1, BLOCK)
    if stored.kind == "int8":
        fields = [integers.view(np.uint8)]
    elif stored.kind == "int5":
        codes = (integers + 16).view(np.uint8)
        fields = [np.packbits(codes >> 4, axis=-1, bitorder="little"), _nibbles(codes)]
    elif stored.kind == "iq4_nl":
        fields = [_nibbles(_IQ4_NL_CODES[integers.view(np.uint8)])]
    else:
        fields = [_nibbles((integers + 8).view(np.uint8))]
    scales = stored.scales.repeat_interleave(stored.group_size // BLOCK, 1)
    return np.concatenate([_float_bytes(name, scales[..., None], "F16"), *fields], axis=2)


def _q6_k(name: str, integers: np.ndarray, scales: torch.Tensor) -> np.ndarray:
    """A block of 256 has the low four bits of each half, the high two of each half, 16 scales, and their scale."""
    halves = (integers + 32).view(np.uint8).reshape(len(integers), -1, 2, 128)
    quarters = (halves >> 4).reshape(*halves.shape[:3], 4, 32)
    high = np.bitwise_or.reduce(quarters << np.arange(0, 8, 2, dtype=np.uint8)[:, None], axis=3)
    outer, inner = two_level(scales, 16)
    fields = (_nibbles(halves), high, inner.to(torch.int8).numpy().view(np.uint8), _float_bytes(name, outer, "F16"))
    return np.concatenate([field.reshape(*halves.shape[:2], -1) for field in fields], axis=2)


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """The low four bits of each. The first half of the last axis goes into low nibbles, and the second into high."""
    first, second = np.split(codes, 2, axis=-1)
    return (first & 15) | (second << 4)


def _float_bytes(name: str, values: torch.Tensor, float_type: str) -> np.ndarray:
    narrow = values.to(_TORCH_TYPES[float_type]).contiguous()
    if not narrow.isfinite().all():
        raise ArtifactError(
            f"{name} has a value that is not finite in {float_type}.",
            "Check the model. If its weights are only large, set engine.dtype=bfloat16 or float32.",
        )
    return narrow.flatten().view(torch.uint8).reshape(*narrow.shape[:-1], -1).numpy()
