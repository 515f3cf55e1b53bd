"""Quantizes a model's blocks one after another. Each is calibrated on what the unquantized blocks before it give."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from pipeline.batch_sizes import CALIBRATION_TOKENS
from pipeline.checkpoints.linear import file_tensors
from pipeline.console import log, track
from pipeline.errors import ArtifactError
from pipeline.fast_yaml import YAML_LOADER
from pipeline.formats import Quantization
from pipeline.memory import release_memory
from pipeline.models.decoder import Decoder, Model
from pipeline.models.layered import Part
from pipeline.models.layered_original import LayeredOriginal
from pipeline.models.passage import Passage, Rows
from pipeline.models.separate_experts import separate_experts
from pipeline.quantization import candidates
from pipeline.quantization.compensating import Reader, round_block
from pipeline.quantization.excluding import excluded_modules
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.moments import Input, Moments, block_inputs, watching
from pipeline.quantization.progress import Finished, Progress

_LARGE_BLOCK = 5e7  # bytes; for less, a full collection of garbage is not worth its time
_LEAST_TOKENS = 32  # on which each expert is calibrated, in each batch


@dataclass
class _Result:
    tensors: dict[str, Tensor]
    block: Finished
    folds: dict[str, Tensor] = field(default_factory=dict)
    aside: dict[str, Tensor] = field(default_factory=dict)  # see `Progress`


def quantize_blocks(job: CalibrateJob, model: LayeredOriginal, description: Model, progress: Progress) -> Passage:
    """Those that `progress` lacks. A format that needs no calibration never runs the model."""
    windows = Rows.split(np.array(job.fitted), CALIBRATION_TOKENS[job.device]) if job.recipe.calibrated else []
    passage = Passage(model, windows, progress.states)
    linears = _linear_modules(model, description) if job.recipe.exclude else []
    excluded = set(excluded_modules(job.recipe.exclude, linears, description))
    if job.recipe.rounds:
        _import_modelopt()
    if done := progress.done:
        log.info("Going on after the %d of %d layers that an earlier run finished", done, model.layers)
    label = "Weighing the columns" if job.recipe.importance else "Copying the weights"
    label = f"Quantizing to {job.recipe.format}" if job.recipe.rounds else label
    log.info("%s", label)
    for index in track(range(model.layers), label, "layers", start=done):
        part = model.load(index)
        result = _finish(job, part, description.only(index), passage, excluded)
        block = replace(result.block, unused=tuple(model.unused[index]))
        progress.add(index, as_published(part.view, description, result.tensors), result.folds, result.aside, block)
        passage.forget(index)
        del part, result
        if model.block_bytes > _LARGE_BLOCK:
            release_memory()
    return passage


def as_published(model: Any, description: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A described model's tensors keep the names of their modules. Any other's get back those of its source."""
    return tensors if isinstance(description, Decoder) else revert_weight_conversion(model, tensors)


def narrowed(tensors: Mapping[str, Tensor], dtype: str) -> dict[str, Tensor]:
    """Each in that type, if it is the same there. They were widened only to be run."""
    pairs = ((name, tensor, tensor.to(getattr(torch, dtype))) for name, tensor in tensors.items())
    return {
        name: narrow if wide.is_floating_point() and narrow.to(wide).equal(wide) else wide
        for name, wide, narrow in pairs
    }


def _import_modelopt() -> None:
    """It would import all of Inductor for a function that we never call, and parse its many presets in pure Python."""
    with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"), patch.object(yaml, "SafeLoader", YAML_LOADER):
        import pipeline.quantization.recipes  # noqa: F401


def _finish(job: CalibrateJob, part: Part, description: Model, passage: Passage, excluded: Collection[str]) -> _Result:
    view = part.view
    recipe = job.recipe
    mixtures = separate_experts(view, description, copy=True)
    for mixture in mixtures:
        mixture.least_tokens = _LEAST_TOKENS
    inputs = block_inputs(description.blocks[0], excluded) if recipe.method.compensate or recipe.importance else []
    with watching(view, inputs, diagonal=not recipe.method.compensate) as moments:
        if not passage.advance(part):
            raise ArtifactError(
                f"The model overflows in {view.dtype} on the calibration text.",
                "Set engine.dtype=bfloat16, or quantize.device=cpu to calibrate in float32.",
            )
    block = Finished(unreached=tuple(mixture.unreached for mixture in mixtures))
    if not recipe.rounds:
        transposed = tuple(name for name, module in view.named_modules() if isinstance(module, Conv1D))
        tensors = narrowed(view.state_dict(), description.dtype) if recipe.importance else view.state_dict()
        importance = {name: own.energies() for reader, own in moments.items() for name in reader}
        return _Result(tensors, replace(block, transposed=transposed), aside=importance)
    if not recipe.method.compensate:
        return _by_modelopt(job, recipe, part, description, passage, excluded, block)
    # ModelOpt still calibrates the cache, and lays out the block. Its own GPTQ loses as much as rounding to nearest.
    cache_only = Quantization(format="none", kv_cache=recipe.kv_cache)
    result = _by_modelopt(job, cache_only, part, description, passage, excluded, block)
    return _compensated(job, description, inputs, moments, result)


def _by_modelopt(
    job: CalibrateJob,
    recipe: Quantization,
    part: Part,
    description: Model,
    passage: Passage,
    excluded: Collection[str],
    block: Finished,
) -> _Result:
    from pipeline.quantization.calibration import body_schemes, quantize_model, reset_kv_scales
    from pipeline.quantization.packing import pack

    view = part.view
    # ModelOpt finds the siblings in an opaque block by calling the model.
    with patch.object(view, "forward", lambda *_: passage.repeat(part, 1)):
        folds = quantize_model(
            view, description, recipe, lambda _: passage.repeat(part), excluded, job.requirements.unsmoothed
        )
        if job.requirements.kv_scales == "one":
            reset_kv_scales(view)
        schemes = body_schemes(view, recipe)
        tensors, packing = pack(view, join=recipe.calibrated and not isinstance(description, Decoder))
    return _Result(tensors, replace(block, schemes=schemes, packing=packing), folds)


def _compensated(
    job: CalibrateJob, description: Model, inputs: list[Input], moments: Mapping[Reader, Moments], floats: _Result
) -> _Result:
    from pipeline.quantization.calibration import unsmoothed_modules
    from pipeline.quantization.packing import with_smoothed_integers

    scheme = job.recipe.scheme
    tensors = floats.tensors
    rounded = round_block(
        tensors,
        description.blocks[0],
        inputs,
        moments,
        job.requirements.choices or [scheme],
        unsmoothed=unsmoothed_modules(description, job.requirements.unsmoothed),
        signed=job.requirements.signed_scales,
    )
    if job.recipe.method.search:
        return _Result(tensors, floats.block, rounded.folds, candidates.packed(rounded.candidates, rounded.factors))
    for name, options in rounded.candidates.items():
        tensors |= file_tensors(name, options[scheme])
    packing = with_smoothed_integers(floats.block.packing, rounded.candidates, scheme.group)
    block = replace(floats.block, schemes=dict.fromkeys(rounded.candidates, scheme), packing=packing)
    return _Result(tensors, block, rounded.folds)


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
