"""From a downloaded model to its quantized blocks, in ModelOpt's unified layout."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from pipeline.checkpoints.info import FOLDS_FILE, IMPORTANCE_FILE, StoredWeights
from pipeline.checkpoints.shards import write_shards
from pipeline.console import log
from pipeline.errors import ArtifactError, InputError
from pipeline.files import read_json, write_json
from pipeline.formats import FLOAT
from pipeline.models.layered_original import LayeredOriginal
from pipeline.models.loading import end_modules
from pipeline.quantization.blocks import as_published, narrowed, quantize_blocks
from pipeline.quantization.ends import head_moments, write_candidates
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.portable import portable_config
from pipeline.quantization.progress import Finished, Progress
from pipeline.sources.identity import network_config

_ENDS = "ends"


def calibrate(job: CalibrateJob) -> None:
    """Write the weights, the config and `checkpoint.json` into the folder `job.output`."""
    stored = job.stored()
    model = LayeredOriginal(
        job.model, job.dtype, job.device, merged=job.merged_adapters, trust_remote_code=job.trust_remote_code
    )
    vocab = len(model.model.get_input_embeddings().weight)  # an adapter may have resized it
    if (largest := max(map(max, job.windows), default=0)) >= vocab:
        raise InputError(
            f"The calibration text has the token id {largest}, but the model has only {vocab} rows.",
            "The tokenizer has a token that the model lacks. Take it out of the text, or resize the embeddings.",
        )
    # Merging an adapter into one end of a tied model unties it.
    description = replace(stored.model, vocab=vocab, tied=model.model.config.tie_word_embeddings)
    stored = replace(stored, ends=end_modules(model.model), model=description)
    with tempfile.TemporaryDirectory(dir=job.output.parent) as scratch:
        progress = Progress(job.progress or Path(scratch))
        passage = quantize_blocks(job, model, description, progress)
        if job.recipe.method.compensate:
            write_candidates(job, model, description.described(), progress, head_moments(model, passage))
        elif job.recipe.importance:
            importance = {stored.ends[1]: head_moments(model, passage, diagonal=True).energies().cpu()}
            for index in range(model.layers):
                importance |= load_file(progress.aside(index))
            save_file(importance, job.output / IMPORTANCE_FILE)
        _write(job, model, stored, progress)


def _write(job: CalibrateJob, model: LayeredOriginal, stored: StoredWeights, progress: Progress) -> None:
    blocks = progress.blocks()
    schemes = {name: scheme for block in blocks for name, scheme in block.schemes.items()}
    if job.recipe.scheme != FLOAT and not job.recipe.method.search and not schemes:
        raise ArtifactError("No layer was quantized.", "Check quantize.exclude, or use quantize=none.")
    ends = as_published(model.model, stored.model, model.model.state_dict())
    matrices = [name.removesuffix(".weight") for name, tensor in ends.items() if tensor.ndim == 2]
    once = {tensor.data_ptr(): name for name, tensor in reversed(ends.items())}  # a tied head is left out
    kept = {name: ends[name] for name in once.values()}
    progress.keep(_ENDS, narrowed(kept, stored.model.dtype) if job.recipe.importance else kept)
    parts = [progress.file(name) for name in (_ENDS, *range(model.layers))]
    write_shards(parts, job.output, 10e9 if job.recipe.rounds else 2e9)
    if folds := progress.folds():
        save_file(folds, job.output / FOLDS_FILE)
    config = _write_config(job, model.model, blocks, matrices)
    notes = _unused_note(sorted(model.unused[None] + [name for block in blocks for name in block.unused]))
    if job.recipe.preset.calibrated or job.recipe.importance:
        notes += _unreached_note(blocks)
    for note in notes:
        log.warning("%s", note)
    transposed = tuple(name for block in blocks for name in block.transposed)
    all_notes = (*stored.model.notes, *notes)
    replace(stored, model_config=config, schemes=schemes, transposed=transposed, notes=all_notes).write(job.output)


def _write_config(job: CalibrateJob, model: Any, blocks: list[Finished], floats: list[str]) -> dict[str, Any]:
    """Returns it without its account of the quantization."""
    path = job.output / "config.json"
    # ModelOpt would otherwise look for the source folder.
    model.name_or_path = model.config._name_or_path = ""
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(path)
    if job.recipe.rounds and not job.recipe.method.search:  # no other program reads a mix of our kinds
        from pipeline.quantization.packing import write_account

        write_account(model, [block.packing for block in blocks], floats, job.output)
    config = portable_config(network_config(read_json(path))) | {
        "tie_word_embeddings": model.config.tie_word_embeddings
    }
    write_json(path, config)
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _unused_note(names: list[str]) -> list[str]:
    note = f"The source has {len(names)} tensor(s) that the model does not use, such as"
    return [f"{note} {names[0]}."] if names else []


def _unreached_note(blocks: list[Finished]) -> list[str]:
    mixtures = (experts for block in blocks for experts in block.unreached)
    unreached = [f"expert {index} of mixture {number}" for number, experts in enumerate(mixtures) for index in experts]
    if not unreached:
        return []
    return [
        f"No calibration token was routed to {len(unreached)} expert(s), such as {unreached[0]}. They were calibrated "
        "on other tokens of their layer. Raise quantize.calib.size, or give more varied text."
    ]
