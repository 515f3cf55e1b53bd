"""What `trtllm-serve`, `trtllm-bench` and `trtllm-eval` read from an engine folder, and their command lines."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from pipeline.engines.jobs import BuildJob
from pipeline.engines.tensorrt_llm.options import SERVE_CONFIG, Backend, Options
from pipeline.files import read_json, write_json, write_text
from pipeline.limits import Limits
from pipeline.quantization.portable import portable_config

_BENCH = "bench"
_REQUESTS = f"{_BENCH}/requests.jsonl"
_BENCH_TOKENS = 128
_BENCH_BATCHES = 8
_MMLU_ANSWER = 2  # tokens


def prepare_serving(job: BuildJob[Options], backend: Backend) -> dict[str, Any]:
    """Write the files. Returns `serve` and `commands` for the manifest, which are run in the engine's folder."""
    serve, bench, evaluate = _for_engine(job) if backend == "tensorrt" else _for_checkpoint(job)
    longest_prompt = min(job.limits.max_input_len, job.limits.max_seq_len - _MMLU_ANSWER)
    commands = []
    if bench:
        _write_requests(job.output / _REQUESTS, job.limits, job.info.model.vocab)
        commands.append(["trtllm-bench", *bench, "--dataset", _REQUESTS])
    # Its other tasks need packages that TensorRT-LLM does not install.
    commands.append(["trtllm-eval", "--model", backend, *evaluate, "mmlu", "--max_input_length", str(longest_prompt)])
    return {"serve": ["trtllm-serve", backend, *serve], "commands": commands}


def _for_checkpoint(job: BuildJob[Options]) -> tuple[list[str], list[str], list[str]]:
    """The arguments of the three commands. pytorch is their default backend."""
    config = _flags(extra_llm_api_options=SERVE_CONFIG)
    sizes = _flags(
        max_batch_size=job.limits.max_batch_size,
        max_num_tokens=job.options.tokens_per_step(job.limits),
        tp=job.options.tensor_parallel,
        pp=job.options.pipeline_parallel,
    )
    serve = [*_flags(tokenizer="."), *config]
    return serve, [*_flags(model="pytorch", model_path="pytorch"), "throughput", *sizes, *config], config


def _for_engine(job: BuildJob[Options]) -> tuple[list[str], list[str], list[str]]:
    """The arguments of the three commands. There are none for `trtllm-bench` where it cannot work."""
    # The server takes further end tokens from the engine's folder, and the type of model from the tokenizer's.
    write_json(job.output / "tensorrt/generation_config.json", {"eos_token_id": list(job.info.end_ids)})
    serve = _flags(
        backend="tensorrt",
        tokenizer=".",
        max_batch_size=job.limits.max_batch_size,
        max_seq_len=job.limits.max_seq_len,
        max_num_tokens=read_json(job.output / "tensorrt/config.json")["build_config"]["max_num_tokens"],
        tp_size=job.options.tensor_parallel,
        pp_size=job.options.pipeline_parallel,
    )
    if job.info.model_config["model_type"] == "chatglm":
        # transformers reads its config only through the makers' code, which an export does not carry.
        return serve, [], serve
    config = portable_config(job.info.model_config | {"dtype": job.info.model.dtype})
    write_json(job.output / "config.json", config)
    # Even for an engine, trtllm-bench fails without a Hugging Face folder that has weights. It only counts them.
    write_json(job.output / _BENCH / "config.json", config)
    job.tokenizer.write(job.output / _BENCH)
    save_file({"placeholder": np.zeros(1, np.float32)}, job.output / _BENCH / "model.safetensors")
    bench = [*_flags(model=_BENCH, model_path=_BENCH), "throughput", *_flags(backend="tensorrt", engine_dir="tensorrt")]
    return serve, bench, serve


def _flags(**values: object) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def _write_requests(path: Path, limits: Limits, vocab: int) -> None:
    """Random prompts that fit the engine, in the format of `trtllm-bench`."""
    prompt = min(_BENCH_TOKENS, limits.max_input_len, limits.max_seq_len // 2)
    answer = min(_BENCH_TOKENS, limits.max_seq_len - prompt)
    rng = random.Random(0)
    requests = (
        {"task_id": task, "input_ids": rng.choices(range(vocab), k=prompt), "output_tokens": answer}
        for task in range(_BENCH_BATCHES * limits.max_batch_size)
    )
    write_text(path, "".join(json.dumps(request) + "\n" for request in requests))
