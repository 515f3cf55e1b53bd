"""From a downloaded model to a checkpoint in ModelOpt's unified layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.checkpoints.info import CheckpointInfo
from pipeline.console import working
from pipeline.files import read_json, write_json
from pipeline.formats import CheckpointRequirements, Quantization
from pipeline.models.family import describe
from pipeline.sources.repository import read_origin
from pipeline.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class QuantizeJob:
    """The argument of `export_checkpoint`, here or in the `checkpoint.py` of an engine with its own layout."""

    model: Path  # read-only
    output: Path
    recipe: Quantization
    tokenizer: Tokenizer
    end_ids: tuple[int, ...]
    windows: Sequence[Sequence[int]] = ()  # calibration token rows, if the recipe is calibrated
    merged_adapters: Sequence[Path] = ()
    requirements: CheckpointRequirements = field(default_factory=CheckpointRequirements)
    device: str = "cpu"
    trust_remote_code: bool = False

    def info(self) -> CheckpointInfo:
        config = read_json(self.model / "config.json")
        return CheckpointInfo(
            layout=self.requirements.layout,
            recipe=self.recipe,
            origin=read_origin(self.model),
            merged_adapters=tuple(read_origin(folder) for folder in self.merged_adapters),
            model=describe(config),
            model_config={key: value for key, value in config.items() if key != "_name_or_path"},
            end_ids=self.end_ids,
        )


def export_checkpoint(job: QuantizeJob) -> None:
    """Write weights, config, tokenizer and `checkpoint.json` into the folder `job.output`."""
    from transformers.pytorch_utils import Conv1D

    from pipeline.models.loading import load_model, merge_adapters

    info, recipe = job.info(), job.recipe
    untouched = not recipe.rounds
    with working("Loading the model"):
        dtype = _working_dtype(job, info.model.dtype, untouched)
        model = load_model(
            job.model, dtype, "cpu" if untouched else job.device, trust_remote_code=job.trust_remote_code
        )
        model = merge_adapters(model, job.merged_adapters)
    # ModelOpt would otherwise look for the source folder, and copy its files and its remote code along.
    model.name_or_path = model.config._name_or_path = ""
    if untouched:
        model.save_pretrained(job.output, max_shard_size="2GB")
        conv1d = tuple(name for name, module in model.named_modules() if isinstance(module, Conv1D))
        info = replace(info, transposed=conv1d)
    else:
        from pipeline.quantization.calibration import export_model, quantize_model

        folds = quantize_model(model, info.model, recipe, job.windows, job.requirements.unsmoothed)
        if job.requirements.kv_scales == "one":
            _reset_kv_scales(model)
        info = replace(info, schemes=export_model(model, recipe, folds, job.output))
    config = portable_config(read_json(job.output / "config.json")) | {
        "tie_word_embeddings": model.config.tie_word_embeddings
    }
    write_json(job.output / "config.json", config)
    write_json(job.output / "generation_config.json", {"eos_token_id": list(job.end_ids)})
    job.tokenizer.write(job.output)
    config.pop("quantization_config", None)
    # Merging an adapter into one end of a tied model unties it.
    description = replace(info.model, tied=config["tie_word_embeddings"])
    replace(info, model=description, model_config=config).write(job.output)


def _reset_kv_scales(model: Any) -> None:
    """ModelOpt exports the peak that a quantizer saw, divided by the largest value of its format."""
    for name, quantizer in model.named_modules():
        if name.endswith(("k_bmm_quantizer", "v_bmm_quantizer")) and quantizer.is_enabled:
            quantizer.amax = quantizer.amax.new_full(quantizer.amax.shape, quantizer.maxbound)


def _working_dtype(job: QuantizeJob, stored: str, untouched: bool) -> str:
    if job.requirements.dtype:
        return job.requirements.dtype
    if untouched:
        return "float32" if job.merged_adapters else "auto"
    return stored if job.device == "cuda" else "float32"


def portable_config(config: dict[str, Any]) -> dict[str, Any]:
    """Add the spellings of transformers 4, which ignores `rope_parameters` and would silently use a base of 10000."""
    config = {key: value for key, value in config.items() if key not in ("_name_or_path", "auto_map")}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        kind = rope.get("rope_type", "default")
        if config["model_type"] == "phi3" and kind == "longrope":
            # Version 4 insists on exactly these three keys for Phi-3, and derives the rest as version 5 does.
            derived = ("rope_type", "original_max_position_embeddings")
            rope = {key: value for key, value in rope.items() if key not in derived} | {"type": kind}
        if kind != "default":
            config["rope_scaling"] = rope
    return config | {"torch_dtype": config.get("dtype")}
