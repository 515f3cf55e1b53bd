"""Makes a checkpoint of the calibrated weights, by adding what is cheap to change."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file, save_file

from pipeline.budget import Budget
from pipeline.checkpoints.info import HEAD_FILE, CheckpointInfo, StoredWeights
from pipeline.checkpoints.linear import file_tensors
from pipeline.checkpoints.reader import Checkpoint
from pipeline.files import copy_files, folder_files, link_file, read_json, write_json
from pipeline.formats import FLOAT, UNIFIED, Quantization
from pipeline.quantization import candidates
from pipeline.quantization.choosing import write_choice
from pipeline.quantization.head import round_table
from pipeline.sources.configs import local_config
from pipeline.sources.identity import token_settings
from pipeline.sources.licences import licence_files
from pipeline.sources.repository import read_origin
from pipeline.sources.sampling_defaults import sampling_defaults
from pipeline.text.tokenizer import Tokenizer


def finish_checkpoint(
    calibrated: Path,
    output: Path,
    *,
    model: Path,
    merged_adapters: Sequence[Path],
    recipe: Quantization,
    tokenizer: Tokenizer,
    end_ids: tuple[int, ...],
    budget: Budget | None = None,
) -> None:
    """The head's format, the choices within a budget, the tokenizer, the end tokens, the licences and the origin."""
    stored = StoredWeights.read(calibrated)
    tokens = token_settings(local_config(model))
    for name, path in folder_files(calibrated).items():
        if not name.startswith((candidates.FOLDER, "model") if budget else candidates.FOLDER):
            link_file(path, output / name)
    tokenizer.write(output)
    licences = []
    for place, source in {"": model, **{f"merged/{uid}/": one for uid, one in enumerate(merged_adapters)}}.items():
        names = licence_files(source)
        copy_files(source, names, output / place)
        licences += [place + name for name in names]
    info = CheckpointInfo(
        **vars(replace(stored, model_config=stored.model_config | tokens)),
        origin=read_origin(model),
        merged_adapters=tuple(read_origin(folder) for folder in merged_adapters),
        end_ids=end_ids,
        sampling=sampling_defaults(model),
        licences=tuple(licences),
    )
    info.write(output)
    if stored.layout == UNIFIED:
        write_json(output / "config.json", read_json(output / "config.json") | tokens)
        write_json(output / "generation_config.json", {"eos_token_id": list(end_ids)})
    if budget:
        write_choice(calibrated, output, info, recipe, budget)
    elif recipe.head_scheme != FLOAT:
        _add_head(Checkpoint(output), recipe, calibrated / candidates.FOLDER / candidates.HEAD_HESSIAN)


def _add_head(checkpoint: Checkpoint, recipe: Quantization, statistics: Path) -> None:
    info = checkpoint.info
    name = info.ends[1]
    weight = checkpoint.module(checkpoint.ends(*info.ends)[1]).values
    hessian = load_file(statistics)["hessian"] if recipe.method.compensate else None
    save_file(file_tensors(name, round_table(weight, hessian, recipe.head_scheme)), checkpoint.folder / HEAD_FILE)
    replace(info, recipe=recipe, schemes=info.schemes | {name: recipe.head_scheme}).write(checkpoint.folder)
