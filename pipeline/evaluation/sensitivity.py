"""Which layers the rounding of weights hurts most, from one backward pass of the simulated checkpoint.

Rounding to a step d adds noise of variance d^2 / 12 to a weight. To second order that costs half the variance times
the weight's Fisher information, which is the squared gradient under labels that the model draws itself.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.simulation import LayeredSimulation, SimulatedLinear
from pipeline.models.backward import differentiable

_TOKENS = 128
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")  # the experts of a layer share a format, so they count as one
_RELATIVE_STEP = {"fp8": 2**-3.5, "nvfp4": 2**-1.5}  # of a floating-point format, averaged over a binade
_STEP = {"iq4_nl": 14}  # between the values that are used most


def layer_losses(model: LayeredSimulation, ids: Sequence[int]) -> list[dict[str, Any]]:
    """`layer`, its estimated `kl` and its `share` of the sum, worst first. Activation rounding is not counted."""
    checkpoint = model.checkpoint
    if not checkpoint.info.schemes:
        return []
    losses: dict[str, float] = defaultdict(float)
    ids = list(ids[:_TOKENS])

    def watch(name: str) -> Callable[..., None]:
        def on_forward(layer: SimulatedLinear, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
            x = inputs[0].detach() if layer.pre_scale is None else inputs[0].detach() * layer.pre_scale

            def on_gradient(gradient: torch.Tensor) -> None:
                noise = _output_variance(checkpoint.module(name), x.flatten(0, -2).float())
                loss = (gradient.flatten(0, -2).float().square() * noise).sum() / (2 * len(ids))
                losses[_EXPERT_NUMBER.sub("*", name)] += float(loss)

            if output.requires_grad:
                output.register_hook(on_gradient)

        return on_forward

    def watch_all(module: Any) -> list[Any]:
        return [
            layer.register_forward_hook(watch(name))
            for name, layer in module.named_modules()
            if isinstance(layer, SimulatedLinear) and name in checkpoint.info.schemes
        ]

    hooks = watch_all(model.model)
    with differentiable(model, lambda part: watch_all(part.view)):
        logits = model.model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
    logp = logits[0].float().log_softmax(-1)
    labels = torch.multinomial(logp.detach().exp().cpu(), 1, generator=torch.Generator().manual_seed(0))
    logp.gather(1, labels.to(logp.device)).sum().backward()
    for hook in hooks:
        hook.remove()
    total = sum(losses.values()) or 1.0
    ranked = sorted(losses.items(), key=lambda item: -item[1])
    return [{"layer": name, "kl": float(f"{kl:.3g}"), "share": round(kl / total, 4)} for name, kl in ranked]


def _output_variance(stored: Linear, x: torch.Tensor) -> torch.Tensor:
    """[tokens, out]: the variance that rounding adds to the layer's output on the input x [tokens, in]."""
    assert stored.scales is not None
    if stored.kind in _RELATIVE_STEP:
        return x.square() @ (stored.dequantize().to(x.device) * _RELATIVE_STEP[stored.kind]).square().T / 12
    energy = x.square().unflatten(1, (stored.scales.shape[1], -1)).sum(2)
    return energy @ (stored.scales.to(x.device) * _STEP.get(stored.kind, 1)).square().T / 12
