"""Norms. That of a role is the tensor `role.eps` and, where it has them, `role.weight` and `role.bias`."""

import torch
from torch import Tensor

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.aoti.plan import Weights
from pipeline.models.pieces import Norm


def norm_weights(checkpoint: Checkpoint, norm: Norm, role: str) -> Weights:
    weight, bias = checkpoint.norm(norm) if norm.weighted else (None, None)
    fields = {"eps": torch.tensor(norm.eps), "weight": weight, "bias": bias}
    return {f"{role}.{field}": tensor for field, tensor in fields.items() if tensor is not None}


def normed(x: Tensor, norm: Norm | None, weights: Weights, role: str) -> Tensor:
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + weights[f"{role}.eps"])
    if norm.weighted:
        x = x * weights[f"{role}.weight"]
    return x + weights[f"{role}.bias"] if f"{role}.bias" in weights else x
