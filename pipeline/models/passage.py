"""Takes any amount of text through a model a layer at a time. Each block is loaded once, and the hidden states wait in
files, which are mapped into memory a batch at a time."""

import shutil
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.models.layered import Layered, Part


@dataclass(frozen=True)
class Rows:
    """A batch."""

    ids: np.ndarray  # [rows, tokens]
    adapter: int = -1  # a uid; this one means the base model

    @classmethod
    def split(cls, windows: np.ndarray, tokens: int, adapter: int = -1) -> "list[Rows]":
        """Into batches of about so many tokens."""
        step = max(1, tokens // windows.shape[1])
        return [cls(windows[start : start + step], adapter) for start in range(0, len(windows), step)]


class _Reached(Exception):
    """Ends the model's `forward` after the block that is wanted."""


class Passage:
    """`folder/N/` holds what block N gets from the block before it, in a file for each batch."""

    def __init__(self, model: Layered, batches: Sequence[Rows], folder: Path) -> None:
        self._model = model
        self._batches = batches
        self._folder = folder

    def __len__(self) -> int:
        return len(self._batches)

    def repeat(self, part: Part, batches: int | None = None) -> None:
        """Run a block on its inputs, or on the first of them, for whatever watches it."""
        for number in range(len(self._batches))[:batches]:
            self._through(part, number)

    def advance(self, part: Part) -> bool:
        """Write the inputs of the next block. Returns whether they are finite."""
        finite = True
        for number in range(len(self._batches)):
            state = self._through(part, number)
            output = state["output"]
            finite &= bool((output if torch.is_tensor(output) else output[0]).isfinite().all())
            path = self._file(part.index + 1, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, path)
        return finite

    def forget(self, index: int) -> None:
        """The inputs of a block that is done with."""
        shutil.rmtree(self._folder / str(index), ignore_errors=True)

    def finish(self, number: int, module: Any) -> Any:
        """After the last block: what the model, or its decoder, returns for a batch."""
        state = self._read(self._model.layers, number)
        with self._model.routed(lambda *_: state["output"]):
            return self._forward(module, number)

    def _through(self, part: Part, number: int) -> dict[str, Any]:
        before = self._read(part.index, number) if part.index else {"shared": {}}
        after: dict[str, Any] = {}

        def route(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if index < part.index:
                return before["output"]
            # In such an argument a block can leave tensors for later ones, as Gemma 4 does with its keys.
            shared = {key: value for key, value in kwargs.items() if isinstance(value, MutableMapping)}
            for key, value in shared.items():
                value.update(before["shared"].get(key, {}))
            after["output"] = self._model.run(part, args, kwargs)
            after["shared"] = {key: dict(value) for key, value in shared.items()}
            raise _Reached

        with self._model.routed(route), suppress(_Reached):
            self._forward(self._model.model.get_decoder(), number)
        return after

    @torch.no_grad()
    def _forward(self, module: Any, number: int) -> Any:
        batch = self._batches[number]
        self._model.choose(batch.adapter)
        return module(input_ids=torch.tensor(batch.ids, dtype=torch.int64, device=self._model.device), use_cache=False)

    def _read(self, index: int, number: int) -> dict[str, Any]:
        return torch.load(self._file(index, number), self._model.device, weights_only=True, mmap=True)

    def _file(self, index: int, number: int) -> Path:
        return self._folder / str(index) / f"{number}.pt"
