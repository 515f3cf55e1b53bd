"""transformers holds all experts of a layer in two tensors. Here each gets linear modules, as a checkpoint has them."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.decoder import Model
from pipeline.models.feed_forward import Experts


class Expert(nn.Module):
    def __init__(self, fused: Any, index: int, description: Experts) -> None:
        """Its weights are views of those in `fused`."""
        super().__init__()
        self.activation = fused.act_fn if description.clamp is None else None
        self.clamp = description.clamp
        width = description.width
        gate, up = (
            (slice(width), slice(width, None)) if fused.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
        )
        self.gate_proj = _linear(fused, "gate_up_proj", index, gate)
        self.up_proj = _linear(fused, "gate_up_proj", index, up)
        self.down_proj = _linear(fused, "down_proj", index, slice(None))

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate_proj(x)
        up = self.up_proj(x)
        if self.clamp is None:
            assert self.activation is not None
            return self.down_proj(self.activation(gate) * up)
        gate = gate.clamp(max=self.clamp.limit)
        up = up.clamp(-self.clamp.limit, self.clamp.limit)
        return self.down_proj(gate * torch.sigmoid(self.clamp.slope * gate) * (up + 1))


class SeparateExperts(nn.Module):
    """Not a `ModuleList`, which ModelOpt would take for experts that it must handle in its own way."""

    def __init__(self, fused: Any, description: Experts) -> None:
        super().__init__()
        for index in range(description.count):
            self.add_module(str(index), Expert(fused, index, description))
        self.least_tokens = 0  # for calibration: an expert with fewer also runs on other tokens, to no effect
        self.reached: set[int] = set()  # the experts that the router has chosen so far

    @property
    def unreached(self) -> tuple[int, ...]:
        return tuple(index for index, _ in enumerate(self.children()) if index not in self.reached)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`x` is [tokens, hidden], and the others are [tokens, choices]."""
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.children()):
            tokens, choices = torch.where(chosen == index)
            if len(tokens):
                self.reached.add(index)
            rows = tokens
            if (missing := self.least_tokens - len(tokens)) > 0:
                rows = torch.cat([tokens, torch.linspace(0, len(x) - 1, missing, device=x.device).long()])
            if len(rows):
                update = expert(x[rows])[: len(tokens)] * weights[tokens, choices, None]
                output.index_add_(0, tokens, update.to(x.dtype))
        return output


def separate_experts(model: Any, description: Model, *, copy: bool = False) -> list[SeparateExperts]:
    """In place. With `copy`, each tensor gets memory of its own, so that it can be changed and saved."""
    made = []
    for experts in filter(None, (block.experts for block in description.blocks)):
        separate = SeparateExperts(model.get_submodule(experts.module), experts)
        for tensor in separate.parameters() if copy else ():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        model.set_submodule(experts.module, separate)
        made.append(separate)
    return made


def _linear(fused: Any, name: str, index: int, rows: slice) -> nn.Linear:
    weight = getattr(fused, name)[index]
    weight = (weight.T if fused.is_transposed else weight)[rows]
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if fused.has_bias:
        linear.bias = nn.Parameter(getattr(fused, f"{name}_bias")[index, rows], requires_grad=False)
    return linear
