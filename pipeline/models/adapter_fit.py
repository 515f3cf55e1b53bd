"""Whether an adapter fits a model, by the names and shapes of its tensors."""

import re
from typing import Any

from pipeline.errors import InputError, UnsupportedError
from pipeline.models.decoder import Model
from pipeline.models.stored import require_whole
from pipeline.sources.tensor_files import Listing

_HALF = re.compile(r"(.+)\.lora_([AB])\.weight")
_SAVE_AGAIN = "Save it again with PEFT."
OTHER_MODEL = "Use an adapter that was trained on this model."


def check_pairs(config: dict[str, Any], listing: Listing, model: Model, source: str) -> dict[str, int]:
    """Of the pairs on the model's dense linear layers, which any mode takes. Returns their ranks, by module."""
    if not listing:
        raise InputError(f"Adapter {source} holds no tensors.", _SAVE_AGAIN)
    linears = (linear for block in model.blocks for linear in block.dense_modules)
    shapes = {linear.module: (linear.rows, linear.columns) for linear in linears}
    for name, tensor in listing.items():
        require_whole(name, tensor.shape, f"Adapter {source}")
    ranks = {}
    for module in sorted({match[1] for name in listing if (match := _HALF.fullmatch(name))} & shapes.keys()):
        a, b = (listing.get(f"{module}.lora_{half}.weight") for half in "AB")
        rank = by_pattern(config.get("rank_pattern"), module, config["r"])
        if not (a and b and a.shape[:-1] == b.shape[1:] == [rank]):
            raise InputError(f"Adapter {source}: {module} lacks a pair of rank {rank}.", _SAVE_AGAIN)
        if (shape := (b.shape[0], a.shape[1])) != shapes[module]:
            raise InputError(
                f"Adapter {source}: {module} is {shape}, but the model's is {shapes[module]}.", OTHER_MODEL
            )
        ranks[module] = rank
    return ranks


def runtime_ranks(config: dict[str, Any], listing: Listing, model: Model, source: str) -> dict[str, int]:
    """As `check_pairs`, for an adapter that must hold nothing else."""
    if not model.blocks:
        raise UnsupportedError(f"Run-time LoRA needs a described family, not {model.family}.", "Set lora.mode=merged.")
    ranks = check_pairs(config, listing, model, source)
    for name in listing:
        if not (match := _HALF.fullmatch(name)):
            raise UnsupportedError(f"Adapter {source}: {name} cannot be applied at run time.", "Set lora.mode=merged.")
        if match[1] not in ranks:
            raise UnsupportedError(
                f"Adapter {source} changes {match[1]}, which is no linear layer of this model's decoder.",
                "For the embedding, the head or experts, set lora.mode=merged. Otherwise it is of another model.",
            )
    return ranks


def by_pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """PEFT's rule: the first pattern that matches whole trailing parts of the module's name."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)
