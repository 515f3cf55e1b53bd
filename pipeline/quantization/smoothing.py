"""Scales up the columns of weights whose errors cost most, so that they are rounded more finely than their group."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pipeline.models.pieces import Norm
from pipeline.quantization.gptq import Factors

_WIDEST = 30.0  # times the median, either way


def input_factors(weights: Iterable[Tensor], hessian: Tensor, repeats: tuple[int, int] | None) -> Tensor:
    """[columns]: they multiply the input, and divide the weights.

    A column scaled by s costs its pivot over s^2, and widens its group by its size times s^2. The product of the two
    sums is least where s^4 is the pivot over the size.
    """
    costs = Factors.of(hessian[None]).pivots[0]
    squares = (weight.float().square() for weight in weights)
    sizes = sum(((one / one.mean(1, keepdim=True).clamp(min=1e-30)).sum(0) for one in squares), torch.tensor(1e-6))
    if repeats:  # one factor for the query heads of a value head, so that it can be folded into the rows of v
        costs, sizes = (
            one.view(*repeats, -1).mean(1, keepdim=True).expand(*repeats, -1).flatten() for one in (costs, sizes)
        )
    factors = (sizes / costs) ** 0.25
    return (factors / factors.median()).clamp(1 / _WIDEST, _WIDEST)


def fold_into_norm(tensors: dict[str, Tensor], norm: Norm, floats: Iterable[str], factors: Tensor) -> None:
    """`floats` are the modules that read the norm and are not rounded."""
    weight = tensors[f"{norm.module}.weight"]
    # In 16 bits, a weight near -1 would lose most of what is left of it after the offset.
    dtype = torch.float32 if norm.offset else weight.dtype
    tensors[f"{norm.module}.weight"] = ((weight.float() + norm.offset) * factors - norm.offset).to(dtype)
    if (bias := tensors.get(f"{norm.module}.bias")) is not None:
        tensors[f"{norm.module}.bias"] = (bias * factors).to(dtype)
    for name in floats:
        weight = tensors[f"{name}.weight"]
        tensors[f"{name}.weight"] = (weight / factors).to(weight.dtype)
