"""Writes tensors to a GGUF file. Integers go into Q8_0 and Q4_0 blocks as they are."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType

from pipeline.checkpoints.linear import Linear
from pipeline.engines.llama_cpp.engine import BLOCK
from pipeline.errors import ArtifactError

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
        integers = stored.values.numpy().reshape(len(stored.values), -1, BLOCK)
        if stored.kind == "int4":
            # Offset by 8. Byte i of a block holds element i in its low nibble and element i + 16 in its high one.
            nibbles = (integers + 8).view(np.uint8)
            integers = nibbles[..., : BLOCK // 2] | (nibbles[..., BLOCK // 2 :] << 4)
        scales = stored.scales.repeat_interleave(stored.group_size // BLOCK, 1)
        blocks = np.concatenate([_float_bytes(name, scales[..., None], "F16"), integers.view(np.uint8)], axis=2)
        kind = {"int8": GGMLQuantizationType.Q8_0, "int4": GGMLQuantizationType.Q4_0}[stored.kind]
        writer.add_tensor(f"{name}.weight", blocks.reshape(*rows, -1), raw_dtype=kind)
    if stored.bias is not None:
        add_floats(writer, f"{name}.bias", stored.bias.reshape(rows))


def _float_bytes(name: str, values: torch.Tensor, float_type: str) -> np.ndarray:
    narrow = values.to(_TORCH_TYPES[float_type]).contiguous()
    if not narrow.isfinite().all():
        raise ArtifactError(
            f"{name} has a value that is not finite in {float_type}.",
            "Check the model. If its weights are only large, set engine.dtype=bfloat16 or float32.",
        )
    return narrow.flatten().view(torch.uint8).reshape(*narrow.shape[:-1], -1).numpy()
