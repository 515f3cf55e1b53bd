"""Joins files of tensors into the shards of a checkpoint, holding one tensor at a time.

safetensors' own writer takes all tensors of a file at once.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from pipeline.files import write_json


class _Entry(NamedTuple):
    name: str
    path: Path
    dtype: str
    shape: list[int]
    itemsize: int
    size: int


def write_shards(parts: Sequence[Path], folder: Path, shard_bytes: float) -> None:
    """Under the names that transformers gives them. A part is never divided."""
    shards: list[list[_Entry]] = []
    for entries in map(_entries, parts):
        if not shards or _size(shards[-1]) + _size(entries) > shard_bytes:
            shards.append([])
        shards[-1] += entries
    if len(shards) == 1:
        _write(shards[0], folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, entries in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write(entries, folder / name)
        places |= {entry.name: name for entry in entries}
    index = {"metadata": {"total_size": sum(map(_size, shards))}, "weight_map": places}
    write_json(folder / "model.safetensors.index.json", index)


def _size(entries: list[_Entry]) -> int:
    return sum(entry.size for entry in entries)


def _entries(path: Path) -> list[_Entry]:
    with safe_open(path, "pt") as file:
        return [
            _Entry(name, path, file.get_slice(name).get_dtype(), list(tensor.shape), tensor.itemsize, tensor.nbytes)
            for name in file.keys()  # noqa: SIM118
            for tensor in [file.get_tensor(name)]
        ]


def _write(entries: list[_Entry], path: Path) -> None:
    entries = sorted(entries, key=lambda entry: (-entry.itemsize, entry.name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.size]}
        end += entry.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            with safe_open(entry.path, "pt") as file:
                output.write(file.get_tensor(entry.name).reshape(-1).view(torch.uint8).numpy().data)
