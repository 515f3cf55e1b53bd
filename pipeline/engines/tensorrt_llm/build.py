"""Runs `trtllm-build`, or lays out a checkpoint for the pytorch backend. Either goes into a folder of that name."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from pipeline.console import working
from pipeline.engines.jobs import BuildJob, load_adapters
from pipeline.engines.tensorrt_llm.adapters import Slots, check_roles, slots_for, write_adapters
from pipeline.engines.tensorrt_llm.client import Worker, project_root
from pipeline.engines.tensorrt_llm.engine import ENGINE
from pipeline.engines.tensorrt_llm.flags import build_flags, llm_arguments
from pipeline.engines.tensorrt_llm.install import find_install
from pipeline.engines.tensorrt_llm.layout import lay_out
from pipeline.engines.tensorrt_llm.options import LAYOUT, SERVE_CONFIG, Backend, Options
from pipeline.engines.tensorrt_llm.readback import check_pytorch_checkpoint
from pipeline.engines.tensorrt_llm.serving import prepare_serving
from pipeline.errors import ArtifactError
from pipeline.files import read_json, write_json, write_text
from pipeline.models.lora import Adapter


def build(job: BuildJob[Options]) -> dict[str, Any]:
    options = job.options
    model = job.info.model
    backend: Backend = "tensorrt" if job.info.layout == LAYOUT else "pytorch"
    adapters = load_adapters(job.output, model, job.adapters)
    slots = None
    if adapters:
        slots = slots_for(adapters, model.described(), backend)
        check_roles(slots.roles, model.described(), backend, find_install(options))
        slots = slots if options.max_lora_rank == "auto" else replace(slots, rank=options.max_lora_rank)
    make = _compile if backend == "tensorrt" else _lay_out
    make(job, job.output / backend, adapters, slots)
    return {
        "backend": backend,
        "dtype": read_json(job.checkpoint / "config.json")["dtype"],
        "world_size": options.world_size,
        "lora": slots and slots.plain(),
        **prepare_serving(job, backend),
    }


def _compile(job: BuildJob[Options], output: Path, adapters: list[Adapter], slots: Slots | None) -> None:
    options = job.options
    kept = _timing_cache(job.options)
    with Worker(options.command, strict=options.strict) as worker:
        # The engine's config.json records these paths, so they are relative.
        (worker.folder / "checkpoint").symlink_to(job.checkpoint.resolve())
        flags = ["--checkpoint_dir", "checkpoint", "--output_dir", str(output.resolve())]
        flags += ["--output_timing_cache", "new.cache"]
        flags += build_flags(options, job.limits, job.info.model.family)
        if kept and kept.exists():
            shutil.copyfile(kept, worker.folder / "kept.cache")
            flags += ["--input_timing_cache", "kept.cache"]
        if slots:
            folders = write_adapters(adapters, job.info.model.described(), slots, worker.folder / "lora")
            flags += ["--lora_plugin", options.lora_plugin, "--max_lora_rank", str(slots.rank)]
            flags += ["--lora_dir", *(f"lora/{folder.name}" for folder in folders)]
            flags += ["--lora_target_modules", *slots.table]
        with working("Running trtllm-build"):
            worker.start("build", {"flags": flags})
        if kept and (worker.folder / "new.cache").exists():
            write_text(kept.parent / ".gitignore", "*\n")
            shutil.copyfile(worker.folder / "new.cache", partial := kept.with_suffix(f".{os.getpid()}"))
            partial.replace(kept)
    _check_engine(job, output)
    if slots:
        # The builder stores the family's own table, and Phi-3's would put the up projection in the gate's slot.
        config = read_json(output / "config.json")
        config["build_config"]["lora_config"]["trtllm_modules_to_hf_modules"] = slots.table
        write_json(output / "config.json", config)


def _timing_cache(options: Options) -> Path | None:
    """Timings hold for one TensorRT on one kind of GPU."""
    if options.timing_cache is None:
        return None
    key = json.dumps([ENGINE.toolchain(options), ENGINE.hardware(options).plain()], sort_keys=True)
    return project_root() / options.timing_cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.cache"


def _check_engine(job: BuildJob[Options], output: Path) -> None:
    """`trtllm-build` can lose a rank's engine and still succeed, and lowers limits with only a warning."""
    remedy = "See artifacts/logs/tensorrt_llm-build.log for its reason."
    for name in ("config.json", *(f"rank{rank}.engine" for rank in range(job.options.world_size))):
        if not (output / name).is_file():
            raise ArtifactError(f"trtllm-build wrote no {name}.", remedy)
    built = read_json(output / "config.json")["build_config"]
    for name, asked in job.limits.plain().items():
        if built[name] < asked:
            raise ArtifactError(f"trtllm-build lowered {name} from {asked} to {built[name]}.", remedy)


def _lay_out(job: BuildJob[Options], output: Path, adapters: list[Adapter], slots: Slots | None) -> None:
    check_pytorch_checkpoint(job.checkpoint, job.info.recipe)
    model = job.info.model.described()
    lay_out(job.checkpoint, output, model)
    job.tokenizer.write(output)
    write_json(output / "generation_config.json", {"eos_token_id": list(job.info.end_ids)})
    lora = None
    if slots:
        write_adapters(adapters, model, slots, output / "lora")
        lora = slots.lora_config(len(adapters))
    arguments = llm_arguments(job.options, job.limits, job.info.recipe, lora)
    write_text(job.output / SERVE_CONFIG, yaml.safe_dump(arguments))
