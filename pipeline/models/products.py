"""Matrix products by oneDNN. On AMD processors it is half as fast again as MKL, which torch chooses for float32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_USABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's own, down to the names of the arguments."""
    if _USABLE and input.is_cpu and input.dtype == torch.float32 and input.numel() and not torch.is_grad_enabled():
        bias = None if bias is None else bias.contiguous()  # its strides would be ignored
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return torch.nn.functional.linear(input, weight, bias)


class FastProducts(TorchFunctionMode):
    """Within it, any model's linear layers call `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (linear if func is torch.nn.functional.linear else func)(*args, **(kwargs or {}))
