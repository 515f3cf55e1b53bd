"""Runs ModelOpt on one block of a model."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import unified_export_hf
from modelopt.torch.quantization.model_calib import local_hessian_calibrate, max_calibrate

from pipeline.errors import ArtifactError
from pipeline.formats import FLOAT, Quantization, Scheme
from pipeline.models.decoder import Decoder, Model
from pipeline.quantization.recipes import modelopt_config
from pipeline.quantization.siblings import join_siblings

_CLIP_SEARCH = {"start_multiplier": 0.64, "stop_multiplier": 1.0, "step_size": 0.03}  # shares of a group's peak


def quantize_model(
    model: Any,
    description: Model,
    recipe: Quantization,
    forward: Callable[[Any], None],
    excluded: Collection[str] = (),
    unsmoothed: Sequence[str] = (),
) -> dict[str, torch.Tensor]:
    """Insert and calibrate the quantizers, in place. `description` has the blocks that `model` has.

    `forward` runs them on the calibration text. Returns the folds: for each layer whose smoothing went into the norm
    before it, the factors on its input.
    """
    excluded = [name for name, _ in model.named_modules() if name in excluded]
    plain = (
        sorted(unsmoothed_modules(description, unsmoothed) - set(excluded)) if recipe.method.smoothing == "awq" else []
    )
    folds = {}
    # All of one block may be excluded. `_check_coverage` takes the place of ModelOpt's own check.
    with torch.no_grad(), patch.dict(os.environ, MODELOPT_SKIP_WEIGHT_QUANT_CHECK="1"):
        disabled = [*excluded, *plain, *_kept_in_floats(model, description)]
        mtq.quantize(model, modelopt_config(recipe, disabled), forward if recipe.calibrated else None)
        for name in plain:
            layer = model.get_submodule(name)
            layer.weight_quantizer.enable()
            max_calibrate(layer, lambda layer: layer.weight_quantizer(layer.weight))
        if isinstance(description, Decoder):
            folds = join_siblings(model, description, fold=recipe.method.smoothing == "awq")
        elif recipe.method.smoothing == "awq":
            # The export would do this, giving siblings one scale and folding it, but it would undo the clipping.
            unified_export_hf.requantize_resmooth_fused_llm_layers(model)
        if recipe.method.clip:
            _clip(model, forward, recipe)
        _lift_zero_peaks(model)
    if recipe.scheme != FLOAT:
        _check_coverage(body_schemes(model, recipe), description, excluded)
    return folds


def reset_kv_scales(model: Any) -> None:
    """To 1. ModelOpt exports the peak that a quantizer saw, divided by the largest value of its format."""
    for name, quantizer in model.named_modules():
        if name.endswith(("k_bmm_quantizer", "v_bmm_quantizer")) and quantizer.is_enabled:
            quantizer.amax = quantizer.amax.new_full(quantizer.amax.shape, quantizer.maxbound)


def _lift_zero_peaks(model: Any) -> None:
    """A layer that was added as an identity holds only zeros, and ModelOpt would divide them by a scale of zero."""
    for quantizer in (module for module in model.modules() if isinstance(module, mtq.nn.TensorQuantizer)):
        if quantizer.amax is not None and quantizer.amax.numel() == 1 and not quantizer.amax:
            quantizer.amax = torch.ones_like(quantizer.amax)


def _rounded_modules(description: Model) -> set[str]:
    return {module.module for block in description.blocks for module in block.modules if not module.keep_float}


def _kept_in_floats(model: Any, description: Model) -> list[str]:
    """Of the modules that ModelOpt might quantize in a described model, those that no engine reads so."""
    rounded = _rounded_modules(description)
    kinds = (torch.nn.Linear, torch.nn.Conv1d) if rounded else ()
    return [name for name, module in model.named_modules() if isinstance(module, kinds) and name not in rounded]


def unsmoothed_modules(description: Model, roles: Sequence[str]) -> set[str]:
    """The modules whose input cannot be rescaled."""
    names: set[str] = set()
    for block in description.blocks:
        names.update(name for role, stack in block.linears.items() if role in roles for name in stack.modules)
        if block.experts and block.experts.clamp:  # see `Checkpoint.routed`
            names.update(expert.down.module for expert in block.experts.routed)
    return names


def _check_coverage(quantized: Collection[str], description: Model, excluded: Collection[str]) -> None:
    """ModelOpt says nothing when it passes over a module."""
    if skipped := sorted(_rounded_modules(description).difference(quantized, excluded)):
        raise ArtifactError(
            f"ModelOpt left {len(skipped)} layer(s) unquantized, such as {skipped[0]}.",
            "To accept that, name them in quantize.exclude. Or choose another format.",
        )


def _clip(model: Any, forward: Callable[[Any], None], recipe: Quantization) -> None:
    """AWQ's second step: narrow each group's range where that lowers the error of the layer's output.

    ModelOpt's local-Hessian search does this over all calibration tokens, and far faster than its `awq_clip` over 64.
    It reads a layer's input before the smoothing, so for its duration a hook smooths ahead of it.
    """
    quantizers = {layer: getattr(layer, "input_quantizer", None) for layer in model.modules()}
    smoothed = {layer: found for layer, found in quantizers.items() if found and found.pre_quant_scale is not None}
    with ExitStack() as undo:
        for layer, quantizer in smoothed.items():
            hook = partial(_scale_input, quantizer.pre_quant_scale)
            undo.enter_context(layer.register_forward_pre_hook(hook))
            undo.enter_context(quantizer.disable_pre_quant_scale())
        local_hessian_calibrate(model, forward, fp8_scale_sweep=False, block_size=recipe.group_size, **_CLIP_SEARCH)


def _scale_input(scale: torch.Tensor, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0] * scale


def body_schemes(model: Any, recipe: Quantization) -> dict[str, Scheme]:
    """Read from the quantizers, since ModelOpt spares some modules of its own accord."""
    quantizers = {name: getattr(module, "weight_quantizer", None) for name, module in model.named_modules()}
    return {name: recipe.scheme for name, found in quantizers.items() if found is not None and found.is_enabled}
