"""From a downloaded model to its quantized blocks, in ModelOpt's unified layout."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from pipeline.checkpoints.info import StoredWeights
from pipeline.console import log, working
from pipeline.errors import InputError
from pipeline.files import read_json, write_json
from pipeline.formats import CheckpointRequirements, Quantization
from pipeline.models.family import describe
from pipeline.models.stored import stored_config
from pipeline.sources.identity import network_config

if TYPE_CHECKING:
    from pipeline.models.separate_experts import SeparateExperts

_LEAST_TOKENS = 32  # on which each expert is calibrated, in each batch


@dataclass(frozen=True, kw_only=True)
class CalibrateJob:
    """The argument of `calibrate`, here or in an engine that has a layout of its own."""

    model: Path  # read-only
    output: Path
    recipe: Quantization  # without the head
    windows: Sequence[Sequence[int]] = ()  # calibration token rows, if the recipe is calibrated
    merged_adapters: Sequence[Path] = ()
    requirements: CheckpointRequirements = field(default_factory=CheckpointRequirements)
    dtype: str = "float32"  # to load and export it in; `auto` keeps each tensor as it is
    device: str = "cpu"
    trust_remote_code: bool = False

    def stored(self) -> StoredWeights:
        config = network_config(stored_config(self.model))
        return StoredWeights(
            layout=self.requirements.layout, recipe=self.recipe, model=describe(config), model_config=config
        )


def calibrate(job: CalibrateJob) -> None:
    """Write the weights, the config and `checkpoint.json` into the folder `job.output`."""
    from transformers.pytorch_utils import Conv1D

    from pipeline.models.adapting import merge_adapters
    from pipeline.models.loading import end_modules, load_model
    from pipeline.models.separate_experts import separate_experts

    stored = job.stored()
    with working("Loading the model"):
        model = load_model(job.model, job.dtype, job.device, trust_remote_code=job.trust_remote_code)
        model = merge_adapters(model, job.merged_adapters)
    # ModelOpt would otherwise look for the source folder, and copy its files and its remote code along.
    model.name_or_path = model.config._name_or_path = ""
    vocab = len(model.get_input_embeddings().weight)  # an adapter may have resized it
    stored = replace(stored, ends=end_modules(model), model=replace(stored.model, vocab=vocab))
    if (largest := max(map(max, job.windows), default=0)) >= vocab:
        raise InputError(
            f"The calibration text has the token id {largest}, but the model has only {vocab} rows.",
            "The tokenizer has a token that the model lacks. Take it out of the text, or resize the embeddings.",
        )
    notes = [*stored.model.notes, *_unused_note(model.unused_tensors)]
    layers = separate_experts(model, stored.model, copy=True)
    if stored.model.blocks:
        model._weight_conversions = []  # tensors are saved under the names of their modules, as described
    if job.recipe.rounds:
        # ModelOpt wraps a function that we never call in torch.compile, and so would import all of Inductor.
        with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
            from pipeline.quantization.calibration import export_model, quantize_model

        for layer in layers:
            layer.least_tokens = _LEAST_TOKENS
        folds = quantize_model(model, stored.model, job.recipe, job.windows, job.requirements.unsmoothed)
        if job.recipe.preset.calibrated:
            notes += _unreached_note(layers)
        if job.requirements.kv_scales == "one":
            _reset_kv_scales(model)
        stored = replace(stored, schemes=export_model(model, stored.model, job.recipe, folds, job.output))
    else:
        model.save_pretrained(job.output, max_shard_size="2GB", save_original_format=not stored.model.blocks)
        conv1d = tuple(name for name, module in model.named_modules() if isinstance(module, Conv1D))
        stored = replace(stored, transposed=conv1d)
    (job.output / "generation_config.json").unlink(missing_ok=True)
    # Merging an adapter into one end of a tied model unties it.
    tied = model.config.tie_word_embeddings
    config = portable_config(network_config(read_json(job.output / "config.json"))) | {"tie_word_embeddings": tied}
    write_json(job.output / "config.json", config)
    config.pop("quantization_config", None)
    for note in notes[len(stored.model.notes) :]:
        log.warning("%s", note)
    replace(stored, model=replace(stored.model, tied=tied), model_config=config, notes=tuple(notes)).write(job.output)


def _unused_note(names: list[str]) -> list[str]:
    note = f"The source has {len(names)} tensor(s) that the model does not use, such as"
    return [f"{note} {names[0]}."] if names else []


def _unreached_note(layers: "list[SeparateExperts]") -> list[str]:
    unreached = [
        f"expert {index} of mixture {number}"
        for number, layer in enumerate(layers)
        for index, _ in enumerate(layer.children())
        if index not in layer.reached
    ]
    if not unreached:
        return []
    return [
        f"No calibration token was routed to {len(unreached)} expert(s), such as {unreached[0]}. They were calibrated "
        "on other tokens of their layer. Raise quantize.calib.size, or give more varied text."
    ]


def _reset_kv_scales(model: Any) -> None:
    """ModelOpt exports the peak that a quantizer saw, divided by the largest value of its format."""
    for name, quantizer in model.named_modules():
        if name.endswith(("k_bmm_quantizer", "v_bmm_quantizer")) and quantizer.is_enabled:
            quantizer.amax = quantizer.amax.new_full(quantizer.amax.shape, quantizer.maxbound)


def portable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Add the spellings of transformers 4, which ignores `rope_parameters` and would silently use a base of 10000."""
    config = {key: value for key, value in config.items() if key not in ("_name_or_path", "auto_map")}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        kind = rope.get("rope_type", "default")
        if kind == "longrope" and "original_max_position_embeddings" in config:
            # Version 4 reads that length from the top level, and some of its classes refuse any key that it derives.
            derived = ("rope_type", "original_max_position_embeddings")
            rope = {key: value for key, value in rope.items() if key not in derived} | {"type": kind}
        if kind != "default":
            config["rope_scaling"] = rope
    return config | {"torch_dtype": config.get("dtype")}
