"""The tensors of a model or adapter folder, whichever way they are stored. Only a pickle's list needs torch."""

import pickle
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from pipeline.errors import InputError
from pipeline.sources.repository import local_weight_files

if TYPE_CHECKING:
    from torch import Tensor

# What torch.compile, FSDP, activation checkpointing and Lightning put anywhere in a name.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
# What DistributedDataParallel, PEFT and TRL's value head put before it.
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
FLOATS = tuple(_DTYPES.values())


class Stored(NamedTuple):
    name: str  # in the file
    shape: list[int]
    dtype: str  # one of `FLOATS`, or else as the file names it


Listing = dict[str, Stored]  # by the names that the tensors have without wrappers


def list_tensors(folder: Path, stem: str = "model") -> Listing:
    listing: Listing = {}
    for path in _paths(folder, stem):
        for stored in _listed(path):
            if listing.setdefault(unwrapped(stored.name), stored).name != stored.name:
                raise InputError(
                    f"{folder} has both {listing[unwrapped(stored.name)].name} and {stored.name}.",
                    "Save the model again, so that it holds each tensor once.",
                )
    return listing


def read_tensors(folder: Path, stem: str = "model") -> "Iterator[tuple[str, Tensor]]":
    for path, names in tensor_names(folder, stem).items():
        yield from read_named(path, names)


def tensor_names(folder: Path, stem: str = "model") -> dict[Path, list[str]]:
    """By file, as that spells them."""
    return {path: [stored.name for stored in _listed(path)] for path in _paths(folder, stem)}


def read_named(path: Path, names: Collection[str]) -> "Iterator[tuple[str, Tensor]]":
    """Each is mapped from the file. What has been read of it leaves memory with the last of them."""
    if path.suffix == ".bin":
        tensors = _unpickled(path)
        yield from ((unwrapped(name), tensors[name]) for name in names)
        return
    with _opened(path, "pt") as file:
        yield from ((unwrapped(name), file.get_tensor(name)) for name in names)


def unwrapped(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, pickle.UnpicklingError):
        return InputError(
            f"{path} holds a pickle that is not plain tensors, and loading it could run code.",
            "Convert it to safetensors on a machine where you trust it.",
        )
    cause = str(error).partition("\n")[0] or "it ends too soon"
    return InputError(f"{path} cannot be read: {cause}", "Fetch or save the weights again.")


def _paths(folder: Path, stem: str) -> list[Path]:
    return [folder / name for name in local_weight_files(folder, stem) if not name.endswith(".json")]


def _listed(path: Path) -> Iterator[Stored]:
    if path.suffix == ".bin":
        for name, tensor in _unpickled(path).items():
            yield Stored(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        return
    with _opened(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_slice(name)
            yield Stored(name, tensor.get_shape(), _DTYPES.get(tensor.get_dtype(), tensor.get_dtype()))


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise unreadable(path, error) from error


def _unpickled(path: Path) -> "dict[str, Tensor]":
    import torch

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise unreadable(path, error) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise InputError(f"{path} holds more than tensors by name.", "Save the model with `save_pretrained`.")
    return tensors
