"""A transformers model of which only the ends stay in memory: the embeddings, the final norm and the head.

A stand-in takes the place of each block, so the model's own `forward` still makes the masks and the positions. By
default a stand-in loads its block and runs it. `routed` gives its calls to other code, such as a `Passage`.
"""

import gc
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from math import ceil
from typing import Any

from torch import Tensor, nn

from pipeline.errors import UnsupportedError
from pipeline.memory import release_memory
from pipeline.models.adapting import choose_adapter
from pipeline.models.room import Room

Route = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]  # gets a block's number and its arguments
_COPIES_WHILE_LOADING = 2.5  # of a block: as it is stored, converted, and with its experts joined
_ACTIVATIONS = 24  # what a block holds while it runs, in multiples of its input


@dataclass
class Part:
    """One block with its weights."""

    index: int
    name: str
    view: Any  # a model that has this block alone, under its usual name. Libraries take it for a whole one.
    adapter: int | None = None  # the uid that was chosen last

    def run(self, adapter: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if adapter != self.adapter:
            choose_adapter(self.view, adapter)
            self.adapter = adapter
        return self.view.get_submodule(self.name)(*args, **kwargs)


class Layered(ABC):
    def __init__(self, empty: Any, layers: int, device: str, adapters: int) -> None:
        """`empty` has no weights yet. A subclass fills in its ends, which are all that `model` then has."""
        self.model = empty.eval()
        self.layers = layers
        self.device = device
        self.adapters = adapters
        self.room: Room | None = None  # with it, blocks that a `forward` has loaded are kept while they fit
        self._list = _block_list(empty, layers)
        self._number = re.compile(rf"(?:^|\.){re.escape(self._list.rpartition('.')[2])}\.(\d+)\.")
        self._empty_blocks = list(empty.get_submodule(self._list))
        self.block_bytes = max(sum(one.nbytes for one in block.parameters()) for block in self._empty_blocks)
        self._kept: dict[int, Part] = {}
        self._adapter: int | None = None
        self._route: Route = self._stream
        empty.set_submodule(self._list, nn.ModuleList())
        self._frame = _only(self._copy(empty), self._list)
        stand_ins = (_StandIn(self, index, block) for index, block in enumerate(self._empty_blocks))
        empty.set_submodule(self._list, nn.ModuleList(stand_ins))

    @abstractmethod
    def _fill(self, part: Part) -> None:
        """Give the block its weights, and its adapters."""

    def empty(self, index: int) -> Part:
        view = self._copy(self._frame)
        view.get_submodule(self._list).add_module(str(index), self._copy(self._empty_blocks[index]))
        return Part(index, f"{self._list}.{index}", view)

    def load(self, index: int) -> Part:
        """The caller may change it."""
        gc.collect(1)  # PEFT and ModelOpt leave the last block in cycles; a full collection takes too long
        part = self.empty(index)
        self._fill(part)
        part.view.to(self.device).eval().requires_grad_(False)
        return part

    def visit(self, index: int) -> Part:
        """Only to run it."""
        return self._kept.get(index) or self.load(index)

    def run(self, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return part.run(self._adapter, args, kwargs)

    def layer_in(self, name: str) -> int | None:
        """The number in a tensor's name, which may lack the model's prefix, or have another."""
        return int(match[1]) if (match := self._number.search(name)) else None

    def choose(self, adapter: int) -> None:
        """A uid, or -1 for the base model."""
        if self.adapters and adapter != self._adapter:
            choose_adapter(self.model, adapter)
            self._adapter = adapter

    @contextmanager
    def routed(self, route: Route) -> Iterator[None]:
        self._route = route
        try:
            yield
        finally:
            self._route = self._stream

    def _stream(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reserve = _COPIES_WHILE_LOADING * self.block_bytes + _ACTIVATIONS * hidden_states(args, kwargs).nbytes
        if self.room and self._kept and index == 0 and (lacking := reserve - self.room.free()) > 0:
            for last in sorted(self._kept)[-ceil(lacking / self.block_bytes) :]:
                del self._kept[last]
            release_memory()
        part = self.visit(index)
        output = self.run(part, args, kwargs)
        # The further block is for the KV cache to grow into.
        if self.room and index not in self._kept and self.room.free() > reserve + self.block_bytes:
            self._kept[index] = part
        return output

    def _copy(self, module: Any) -> Any:
        return deepcopy(module, {id(self.model.config): self.model.config})


class _StandIn(nn.Module):
    def __init__(self, owner: Layered, index: int, empty: nn.Module) -> None:
        super().__init__()
        vars(self).update(_owner=owner, _index=index, _empty=empty)  # none of them is a child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._owner._route(self._index, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """A model may ask a block for its kind of attention."""
        return getattr(vars(self).get("_empty"), name)


def hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Among the arguments of a block."""
    return args[0] if args else kwargs["hidden_states"]


def _block_list(model: Any, layers: int) -> str:
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == layers:
            return name
    raise UnsupportedError(
        f"{type(model).__name__} has no list of {layers} layers, so it cannot be run a layer at a time.",
        "Choose a model of a family that docs/engines.md lists.",
    )


def _only(model: Any, path: str) -> Any:
    """In place: with no module but those on the way to `path`."""
    module = model
    for name in path.split("."):
        module._modules = {name: module._modules[name]}
        module._parameters = {}
        module._buffers = {}
        module = module._modules[name]
    model.all_tied_weights_keys = {}
    model.get_input_embeddings = nn.Identity  # PEFT asks it for its parameters
    model.get_output_embeddings = lambda: None
    return model
