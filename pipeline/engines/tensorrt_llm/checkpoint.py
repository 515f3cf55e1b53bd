"""A TensorRT-LLM checkpoint, made by its own converter or quantizer."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline.console import working
from pipeline.engines.tensorrt_llm.client import Worker
from pipeline.engines.tensorrt_llm.readback import ALGORITHMS, check_engine_checkpoint
from pipeline.errors import ArtifactError, InputError, UnsupportedError
from pipeline.files import copy_files, read_json, write_json, write_text
from pipeline.formats import Quantization
from pipeline.quantization import export
from pipeline.quantization.job import CalibrateJob
from pipeline.sources.identity import token_settings
from pipeline.sources.repository import local_weight_files
from pipeline.text.tokenizer_import import import_tokenizer

_LOADERS = {
    "llama": "LLaMAForCausalLM",
    "mistral": "LLaMAForCausalLM",
    "qwen2": "QWenForCausalLM",
    "qwen3": "QWenForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPTForCausalLM",
    "chatglm": "ChatGLMForCausalLM",
    "chatglm1": "ChatGLMForCausalLM",
}
_QFORMATS = {"none": "full_prec", "int8": "int8_wo", "int4": "int4_wo"}


def calibrate(job: CalibrateJob) -> None:
    info = job.stored()
    settings = job.requirements.settings
    ways = settings["tensor_parallel"]
    stages = settings["pipeline_parallel"]
    common = {"dtype": job.requirements.dtype}
    with Worker(settings["command"]) as worker:
        # Its loaders choose a model by words in the path ("mpt", "vila", "chatglm2"), so it is only given this name.
        name = _chatglm_version(job, info.model.family) or "model"
        write_view(job, worker.folder / name, worker.folder / "merged", remote_code=name != "model")
        # The converter for Phi-3 does not round weights.
        if job.recipe.calibrated or (info.model.family == "phi3" and job.recipe.format != "none"):
            write_calibration(job, worker.folder / name, worker.folder / "calibration", info.model.vocab)
            task = "quantize"
            arguments = _quantizer_arguments(job) | {"model_dir": name, "tp_size": ways, "pp_size": stages}
        else:
            task = "convert"
            arguments = {
                "loader": _LOADERS[info.model.family],
                "model": name,
                "output": str(job.output.resolve()),
                "algorithm": ALGORITHMS[job.recipe.format],
                "sizes": {"world_size": ways * stages, "tp_size": ways, "pp_size": stages},
                "more": {} if name == "model" else {"chatglm_version": name},
            }
        with working(f"Making a TensorRT-LLM checkpoint ({job.recipe.format})"):
            worker.start(task, arguments | common)
    for file in ("config.json", *(f"rank{rank}.safetensors" for rank in range(ways * stages))):
        if not (job.output / file).is_file():
            raise ArtifactError(f"TensorRT-LLM wrote no {file}.", "See artifacts/logs/ for its reason.")
    check_engine_checkpoint(job.output, job.recipe)
    # Its int4 has one scale for each row.
    recipe = replace(job.recipe, group_size=None) if job.recipe.format == "int4" else job.recipe
    replace(info, recipe=recipe).write(job.output)


def _chatglm_version(job: CalibrateJob, family: str) -> str | None:
    if family != "chatglm":
        return "chatglm" if family == "chatglm1" else None
    return "chatglm2" if import_tokenizer(job.model).backend.token_to_id("<|user|>") is None else "chatglm3"


def write_view(job: CalibrateJob, view: Path, scratch: Path, *, remote_code: bool) -> None:
    """The model as its loaders may see it. They run any code that they find, so only ChatGLM, with consent, has any.

    Where transformers has a class it is used even with consent: Phi-3's own code is broken from transformers 4.49.
    """
    source = job.model
    if job.merged_adapters:
        scratch.mkdir()
        merging = CalibrateJob(
            model=job.model,
            output=scratch,
            recipe=Quantization(format="none"),
            merged_adapters=job.merged_adapters,
            trust_remote_code=job.trust_remote_code,
        )
        export.calibrate(merging)
        source = scratch
    given = read_json(source / "config.json") | token_settings(read_json(job.model / "config.json"))
    config = export.portable_config(given | {"dtype": given.get("dtype") or given.get("torch_dtype") or "float32"})
    view.mkdir()
    for name in local_weight_files(source):
        (view / name).symlink_to((source / name).resolve())
    if remote_code:
        if not job.trust_remote_code:
            raise UnsupportedError("TensorRT-LLM needs ChatGLM's own code.", "Set model.trust_remote_code=true.")
        code = [path.name for path in source.glob("*.py")]
        if not code or "auto_map" not in given:
            raise InputError(f"{job.model} lacks ChatGLM's own code.", "Use the files as the makers ship them.")
        copy_files(source, code, view)
        # "owner/name--module.Class" would fetch the code from the hub, at whatever commit is newest.
        config["auto_map"] = {kind: target.rpartition("--")[2] for kind, target in given["auto_map"].items()}
    write_json(view / "config.json", config)


def write_calibration(job: CalibrateJob, view: Path, dataset: Path, vocab: int) -> None:
    """The quantizer reads text. So the text is our token ids in decimal, and the view's tokenizer reads them back.

    That keeps the windows exact, and spares ChatGLM's tokenizer code, which fails under transformers 4.57.
    """
    backend = Tokenizer(models.WordLevel({str(token): token for token in range(vocab)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # A token outside the vocabulary: as a special token, "0" would be cut out of "10". Nothing is ever padded.
    backend.add_special_tokens(["<pad>"])
    write_text(view / "tokenizer.json", backend.to_str())
    write_json(view / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"})
    lines = (json.dumps({"text": " ".join(map(str, window))}) + "\n" for window in job.windows)
    write_text(dataset / "train.jsonl", "".join(lines))


def _quantizer_arguments(job: CalibrateJob) -> dict[str, Any]:
    recipe = job.recipe
    length = max(map(len, job.windows), default=1)
    return {
        "output_dir": str(job.output.resolve()),
        "device": "cuda",
        # Its default spreads even a small model over all GPUs, and ModelOpt then cannot export Phi-3.
        "device_map": "sequential",
        "qformat": _QFORMATS.get(recipe.format, recipe.format),
        "kv_cache_dtype": None if recipe.kv_cache == "none" else recipe.kv_cache,
        "awq_block_size": recipe.group_size or 128,
        "calib_dataset": "calibration",
        "calib_size": len(job.windows),
        "calib_max_seq_length": length,
        "tokenizer_max_seq_length": length,
        "batch_size": 1,
        "cp_size": 1,
        "seed": 0,
    }
