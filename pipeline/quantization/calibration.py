"""Runs ModelOpt on a loaded model, and writes its unified checkpoint."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
from modelopt.torch.quantization.model_calib import local_hessian_calibrate, max_calibrate
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from pipeline.checkpoints.info import FOLDS_FILE
from pipeline.console import track, working
from pipeline.errors import ArtifactError
from pipeline.formats import FLOAT, Quantization, Scheme
from pipeline.models.decoder import Decoder, Model
from pipeline.models.loading import end_modules
from pipeline.quantization.recipes import excluded_modules, modelopt_config
from pipeline.quantization.siblings import join_siblings

# AWQ rounds every weight eleven times for each batch, so few large batches are much faster than many small ones.
_BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}
_CLIP_SEARCH = {"start_multiplier": 0.64, "stop_multiplier": 1.0, "step_size": 0.03}  # shares of a group's peak
_JOINING_STEPS = ("_prepare_moe_inputs", "requantize_resmooth_fused_llm_layers")  # `join_siblings` has done their work


def quantize_model(
    model: Any,
    description: Model,
    recipe: Quantization,
    windows: Sequence[Sequence[int]],
    unsmoothed: Sequence[str] = (),
) -> dict[str, torch.Tensor]:
    """Insert and calibrate the quantizers, in place. `windows` are token rows of one length.

    Returns the folds: for each layer whose smoothing went into the norm before it, the factors on its input.
    """
    head = model.get_output_embeddings()
    kinds = (torch.nn.Linear, Conv1D)
    linears = [name for name, module in model.named_modules() if isinstance(module, kinds) and module is not head]
    excluded = excluded_modules(recipe.exclude, linears, description)
    plain = sorted(_unsmoothed(description, unsmoothed) - set(excluded)) if recipe.method.smoothing == "awq" else []
    folds = {}

    def forward(_: Any) -> None:
        step = max(1, _BATCH_TOKENS[model.device.type] // len(windows[0]))
        for start in track(range(0, len(windows), step), "Calibrating"):
            batch = torch.tensor(windows[start : start + step], device=model.device)
            if not model.base_model(input_ids=batch, use_cache=False)[0].isfinite().all():
                raise ArtifactError(
                    f"The model overflows in {model.dtype} on the calibration text.",
                    "Set engine.dtype=bfloat16, or quantize.device=cpu to calibrate in float32.",
                )

    with torch.no_grad(), working(f"Quantizing to {recipe.format} with ModelOpt"):
        disabled = [*excluded, *plain, *_kept_in_floats(model, description), end_modules(model)[1]]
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
        _check_coverage(_body_schemes(model, recipe), description, excluded)
    return folds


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


def _unsmoothed(description: Model, roles: Sequence[str]) -> set[str]:
    """The modules whose input cannot be rescaled."""
    names: set[str] = set()
    for block in description.blocks:
        names.update(name for role, stack in block.linears.items() if role in roles for name in stack.modules)
        if block.experts and block.experts.clamp:  # see `Checkpoint.routed`
            names.update(expert.down.module for expert in block.experts.routed)
    return names


def _check_coverage(quantized: Collection[str], description: Model, excluded: Collection[str]) -> None:
    """ModelOpt says nothing when it passes over a module."""
    if not quantized:
        raise ArtifactError("No layer was quantized.", "Check quantize.exclude, or use quantize=none.")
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


def export_model(
    model: Any, description: Model, recipe: Quantization, folds: dict[str, torch.Tensor], output: Path
) -> dict[str, Scheme]:
    """Write the checkpoint, and return the scheme of each quantized module.

    This packs the weights in place, so the model is of no use afterwards.
    """
    schemes = _body_schemes(model, recipe)
    with torch.no_grad(), working("Exporting the checkpoint"), ExitStack() as undo:
        if isinstance(description, Decoder):
            for step in _JOINING_STEPS:
                undo.enter_context(patch.object(unified_export_hf, step))
        export_hf_checkpoint(model, export_dir=output)
    if folds:
        save_file(folds, output / FOLDS_FILE)
    return schemes


def _body_schemes(model: Any, recipe: Quantization) -> dict[str, Scheme]:
    """Read from the quantizers, since ModelOpt spares some modules of its own accord."""
    quantizers = {name: getattr(module, "weight_quantizer", None) for name, module in model.named_modules()}
    return {name: recipe.scheme for name, found in quantizers.items() if found is not None and found.is_enabled}
