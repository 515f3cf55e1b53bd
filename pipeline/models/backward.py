"""A backward pass a layer at a time. On the way back each block is loaded and run again."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint as recomputed

from pipeline.models.layered import Layered, Part, hidden_states


def differentiable(model: Layered, prepare: Callable[[Part], object]) -> AbstractContextManager[None]:
    """Within it, a forward pass keeps only the input of each block. `prepare` gets a block whenever it is loaded."""

    def route(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def run(x: torch.Tensor) -> Any:
            part = model.load(index)
            prepare(part)
            named = {key: _detached(one) for key, one in kwargs.items() if key != "hidden_states"}
            return model.run(part, (x, *map(_detached, args[1:])), named)

        return recomputed(run, hidden_states(args, kwargs).requires_grad_(), use_reentrant=True)

    return model.routed(route)


def _detached(argument: Any) -> Any:
    """Each block has a backward pass of its own, so none may reach into a graph that they share."""
    return argument.detach() if torch.is_tensor(argument) else argument
