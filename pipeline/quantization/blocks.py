"""Quantizes a model's blocks one after another. Each is calibrated on what the unquantized blocks before it give."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from pipeline.batch_sizes import CALIBRATION_TOKENS
from pipeline.console import log, track
from pipeline.errors import ArtifactError
from pipeline.memory import release_memory
from pipeline.models.decoder import Decoder, Model
from pipeline.models.layered import Part
from pipeline.models.layered_original import LayeredOriginal
from pipeline.models.passage import Passage, Rows
from pipeline.models.separate_experts import separate_experts
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.progress import Finished, Progress

_LARGE_BLOCK = 5e7  # bytes; for less, a full collection of garbage is not worth its time
_LEAST_TOKENS = 32  # on which each expert is calibrated, in each batch


def quantize_blocks(job: CalibrateJob, model: LayeredOriginal, description: Model, progress: Progress) -> None:
    """Those that `progress` lacks. A format that needs no calibration never runs the model."""
    windows = Rows.split(np.array(job.windows), CALIBRATION_TOKENS[job.device]) if job.recipe.calibrated else []
    passage = Passage(model, windows, progress.states)
    excluded: Collection[str] = ()
    if job.recipe.rounds:
        # ModelOpt wraps a function that we never call in torch.compile, and so would import all of Inductor.
        with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
            from pipeline.quantization.recipes import excluded_modules

        linears = _linear_modules(model, description) if job.recipe.exclude else []
        excluded = set(excluded_modules(job.recipe.exclude, linears, description))
    if done := progress.done:
        log.info("Going on after the %d of %d layers that an earlier run finished", done, model.layers)
    label = f"Quantizing to {job.recipe.format}" if job.recipe.rounds else "Copying the weights"
    for index in track(range(model.layers), label, "layers", start=done):
        part = model.load(index)
        tensors, folds, block = _finish(job, part, description.only(index), passage, excluded)
        block = replace(block, unused=tuple(model.unused[index]))
        progress.add(index, as_published(part.view, description, tensors), folds, block)
        passage.forget(index)
        del part, tensors
        if model.block_bytes > _LARGE_BLOCK:
            release_memory()


def as_published(model: Any, description: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A described model's tensors keep the names of their modules. Any other's get back those of its source."""
    return tensors if isinstance(description, Decoder) else revert_weight_conversion(model, tensors)


def _finish(
    job: CalibrateJob, part: Part, description: Model, passage: Passage, excluded: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor], Finished]:
    view = part.view
    mixtures = separate_experts(view, description, copy=True)
    if not job.recipe.rounds:
        transposed = tuple(name for name, module in view.named_modules() if isinstance(module, Conv1D))
        return view.state_dict(), {}, Finished(transposed=transposed)
    from pipeline.quantization.calibration import body_schemes, quantize_model, reset_kv_scales
    from pipeline.quantization.packing import pack

    for mixture in mixtures:
        mixture.least_tokens = _LEAST_TOKENS
    if not passage.advance(part):
        raise ArtifactError(
            f"The model overflows in {view.dtype} on the calibration text.",
            "Set engine.dtype=bfloat16, or quantize.device=cpu to calibrate in float32.",
        )
    unreached = tuple(mixture.unreached for mixture in mixtures)
    # ModelOpt finds the siblings in an opaque block by calling the model.
    with patch.object(view, "forward", lambda *_: passage.repeat(part, 1)):
        folds = quantize_model(
            view, description, job.recipe, lambda _: passage.repeat(part), excluded, job.requirements.unsmoothed
        )
        if job.requirements.kv_scales == "one":
            reset_kv_scales(view)
        schemes = body_schemes(view, job.recipe)
        tensors, packing = pack(view, join=job.recipe.calibrated and not isinstance(description, Decoder))
    return tensors, folds, Finished(schemes=schemes, unreached=unreached, packing=packing)


def _linear_modules(model: LayeredOriginal, description: Model) -> list[str]:
    """All that `quantize.exclude` may name."""
    names = []
    for index in range(model.layers):
        view = model.empty(index).view
        separate_experts(view, description.only(index))
        names += [name for name, module in view.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    head = model.model.get_output_embeddings()
    ends = model.model.named_modules()
    return names + [name for name, module in ends if isinstance(module, nn.Linear) and module is not head]
