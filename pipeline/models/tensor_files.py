"""Streams the tensors of a model or adapter folder, whichever way they are stored."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from pipeline.errors import InputError
from pipeline.sources.repository import local_weight_files


def read_tensors(folder: Path, stem: str = "model") -> Iterator[tuple[str, torch.Tensor]]:
    for name in local_weight_files(folder, stem):
        try:
            if name.endswith(".safetensors"):
                with safe_open(folder / name, "pt") as file:
                    yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
            elif name.endswith(".bin"):
                yield from torch.load(folder / name, map_location="cpu", weights_only=True).items()
        except (SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
            raise unreadable(folder / name, error) from error


def unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, pickle.UnpicklingError):
        return InputError(
            f"{path} holds a pickle that is not plain tensors, and loading it could run code.",
            "Convert it to safetensors on a machine where you trust it.",
        )
    return InputError(f"{path} cannot be read: {str(error).splitlines()[0]}", "Fetch or save the weights again.")
