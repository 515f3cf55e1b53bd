"""The blocks that a calibration has finished, in a folder from which a later run can go on.

N.safetensors, N.folds    the tensors of block N, and its folds
N.aside                   what is no part of the model: the importance of its columns, or its candidates
N.json                    the rest of what is known of it. It is written last, so the block is done once it exists.
states/                   the hidden states
"""

from dataclasses import field
from itertools import count
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.files import read_json, write_json
from pipeline.formats import Scheme
from pipeline.records import Record


class Finished(Record):
    schemes: dict[str, Scheme] = field(default_factory=dict)
    transposed: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # tensors of the source
    unreached: tuple[tuple[int, ...], ...] = ()  # for each mixture, the experts that no token was routed to
    packing: dict[str, Any] = field(default_factory=dict)  # see `packing.pack`


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, path)


class Progress:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.states = folder / "states"

    @property
    def done(self) -> int:
        return next(index for index in count() if not (self._folder / f"{index}.json").exists())

    def add(
        self,
        index: int,
        tensors: dict[str, Tensor],
        folds: dict[str, Tensor],
        aside: dict[str, Tensor],
        block: Finished,
    ) -> None:
        self.keep(index, tensors)
        save_tensors(aside, self.aside(index))
        save_file(folds, self._folder / f"{index}.folds")
        write_json(self._folder / f"{index}.json", block.plain())

    def keep(self, name: int | str, tensors: dict[str, Tensor]) -> None:
        save_tensors(tensors, self.file(name))

    def aside(self, index: int) -> Path:
        return self._folder / f"{index}.aside"

    def file(self, name: int | str) -> Path:
        return self._folder / f"{name}.safetensors"

    def blocks(self) -> list[Finished]:
        return [Finished.parse(read_json(self._folder / f"{index}.json")) for index in range(self.done)]

    def folds(self) -> dict[str, Tensor]:
        files = (load_file(self._folder / f"{index}.folds") for index in range(self.done))
        return {name: fold for file in files for name, fold in file.items()}
