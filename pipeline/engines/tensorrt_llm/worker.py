"""Runs under TensorRT-LLM's own interpreter (Python 3.10 or later), and so imports nothing from this project.

`python worker.py FOLDER` does the task in FOLDER/job.json and replies. In a `run` task it then answers requests, one
JSON line each on stdin, until `null`. Replies are marked JSON lines on stdout. Arrays are .npy files in FOLDER.
If stdin closes, the parent is gone, and the worker kills itself and its children.
"""

import contextlib
import importlib
import importlib.metadata
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

PROTOCOL = 1
MARK = "@enginesmith "
_DISTRIBUTIONS = ("tensorrt_llm", "tensorrt", "torch", "transformers", "nvidia-modelopt")
_OFFLINE = ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "TRTLLM_NO_USAGE_STATS")
_ROWS = 256

Json = dict[str, Any]
Report = Callable[[list[list[int]]], None]


def _gpu_handles() -> list[Any]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    return [
        handle
        for name in filter(None, map(str.strip, visible.split(",")))
        for index, handle in enumerate(handles)
        if name == str(index) or nvml.nvmlDeviceGetUUID(handle).startswith(name)
    ]


def _memory(handle: Any) -> tuple[int, int]:
    """Used and total bytes. NVML reports none for a GPU that shares the host's memory, as in a DGX Spark."""
    import pynvml as nvml

    try:
        info = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError:
        import psutil

        info = psutil.virtual_memory()
    return info.used, info.total


def _used_mb(gpus: int) -> float:
    return sum(_memory(handle)[0] for handle in _gpu_handles()[:gpus]) / 1e6


def probe(programs: list[str]) -> Json:
    """Reads metadata only: importing TensorRT-LLM takes many seconds."""
    versions = {}
    gpus = []
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if "tensorrt_llm" in versions:
        import pynvml as nvml

        for handle in _gpu_handles():
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            memory = _memory(handle)[1] // 10**6
            gpus.append({"name": nvml.nvmlDeviceGetName(handle), "sm": major * 10 + minor, "memory_mb": memory})
    paths = {name: shutil.which(name) for name in programs}
    return {"versions": versions, "gpus": gpus, "programs": {name: path for name, path in paths.items() if path}}


def load() -> None:
    """Loads its native libraries too, and so shows what they lack."""
    importlib.import_module("tensorrt_llm")


def convert(loader: str, model: str, output: str, dtype: str, algorithm: str | None, sizes: Json, more: Json) -> None:
    from tensorrt_llm import Mapping, models
    from tensorrt_llm.models.modeling_utils import QuantConfig
    from tensorrt_llm.quantization import QuantAlgo

    for rank in range(sizes["world_size"]):
        quantization = QuantConfig(quant_algo=QuantAlgo[algorithm] if algorithm else None)
        shard = getattr(models, loader).from_hugging_face(
            model, dtype=dtype, mapping=Mapping(rank=rank, **sizes), quant_config=quantization, **more
        )
        shard.save_checkpoint(output, save_config=rank == 0)
        del shard


def quantize(**arguments: Any) -> None:
    from tensorrt_llm.quantization import quantize_and_export

    quantize_and_export(**arguments)


def build(flags: list[str]) -> None:
    program(["trtllm-build", *flags])


def program(command: list[str], folder: str = ".") -> None:
    """Runs a command of this environment in `folder`. `python` means this interpreter."""
    name, *arguments = command
    if status := subprocess.call([sys.executable if name == "python" else name, *arguments], cwd=folder):
        raise SystemExit(status if status > 0 else 128 - status)


def _save(name: str, logits: Any) -> str:
    """In slices, so that the host never holds a second copy of a long text's logits."""
    import numpy as np

    stored = np.lib.format.open_memmap(f"{name}.npy", "w+", np.float32, tuple(logits.shape))
    for start in range(0, len(logits), _ROWS):
        stored[start : start + _ROWS] = logits[start : start + _ROWS].float().cpu().numpy()
    stored.flush()
    return f"{name}.npy"


def _lora_config(**settings: Any) -> Any:
    try:
        from tensorrt_llm._torch.peft.lora.config import LoraConfig
    except ModuleNotFoundError:  # it moved there late in 1.3
        from tensorrt_llm.lora_helper import LoraConfig
    return LoraConfig(**settings)


class TensorRt:
    """A serialized engine under `ModelRunnerCpp`."""

    def __init__(self, world_size: int, arguments: Json) -> None:
        import tensorrt_llm
        from tensorrt_llm.runtime import ModelRunnerCpp

        if (started := tensorrt_llm.mpi_world_size()) != world_size:
            raise RuntimeError(f"{started} ranks were started, but the engine's world size is {world_size}.")
        self.rank = tensorrt_llm.mpi_rank()
        self.runner = ModelRunnerCpp.from_dir(rank=self.rank, **arguments)

    def close(self) -> None:
        """On the other ranks this blocks, and serves the leader's requests, until the leader calls it too."""
        self.runner.session.shutdown()

    def _call(self, request: Json, **more: Any) -> Any:
        import torch

        rows = request["rows"]
        sampling = dict(request["sampling"])
        if "seed" in sampling:
            sampling["random_seed"] = sampling.pop("seed")
        if any(row["adapter"] >= 0 for row in rows):
            more["lora_uids"] = [str(row["adapter"]) for row in rows]
        if request["table"]:
            more |= {"prompt_table": request["table"], "prompt_tasks": ",".join(map(str, range(len(rows))))}
        for kind in ("stop_words", "bad_words"):
            if any(row[kind] for row in rows):
                more[f"{kind}_list"] = [row[kind] or None for row in rows]
        return self.runner.generate(
            [torch.tensor(row["ids"], dtype=torch.int32) for row in rows],
            max_new_tokens=request["max_new_tokens"],
            num_beams=request["beams"],
            **sampling,
            **more,
        )

    def stream(self, request: Json, report: Report) -> Json:
        # With `return_dict`, every step would copy the context logits. The fill is end_id, which is -1 here.
        answers: list[list[int]] = []
        for step in self._call(request, streaming=True):
            rows = zip(request["rows"], step[:, 0].cpu().numpy(), strict=True)
            answers = [ids[ids >= 0][len(row["ids"]) :].tolist() for row, ids in rows]
            report(answers)
        return {"answers": [[answer] for answer in answers], "logits": []}

    def generate(self, request: Json) -> Json:
        wanted = request["logits"]
        rows = request["rows"]
        found = self._call(
            request, return_dict=True, output_sequence_lengths=True, output_generation_logits=wanted == "generation"
        )
        ids = found["output_ids"].tolist()
        lengths = found["sequence_lengths"].tolist()
        answers = [
            [beam[len(row["ids"]) : length] for beam, length in zip(ids[index], lengths[index], strict=True)]
            for index, row in enumerate(rows)
        ]
        # The first beam's [steps, vocab], or the prompt's [tokens, vocab].
        logits = [row[0] if wanted == "generation" else row for row in found[f"{wanted}_logits"]] if wanted else []
        return {"answers": answers, "logits": [_save(f"logits-{index}", row) for index, row in enumerate(logits)]}


class PyTorch:
    """A Hugging Face checkpoint under the `LLM` API, which starts its own ranks."""

    rank = 0

    def __init__(self, model: str, adapters: list[str], arguments: Json, cache_tokens: int) -> None:
        self.model = model
        self.adapters = adapters
        self.arguments = arguments
        self.cache_tokens = cache_tokens
        self.llm: Any = None
        self.width = 0
        self._load(1)

    def _load(self, width: int) -> None:
        """A request's beam width must equal the instance's, so another width takes another instance."""
        from tensorrt_llm import LLM
        from tensorrt_llm.llmapi import CudaGraphConfig, KvCacheConfig
        from tensorrt_llm.llmapi.llm_args import TorchLlmArgs

        if width == self.width:
            return
        self.close()
        arguments: Json = {**self.arguments, "max_beam_width": width}
        # Reused blocks are not computed again, so their context logits would be missing.
        cache = arguments["kv_cache_config"] | {"enable_block_reuse": False, "max_tokens": self.cache_tokens * width}
        arguments["kv_cache_config"] = KvCacheConfig(**cache)
        for name, kind in (("lora_config", _lora_config), ("cuda_graph_config", CudaGraphConfig)):
            if arguments.get(name) is not None:
                arguments[name] = kind(**arguments[name])
        # While there was a choice, the default sampler ignored seeds, penalties and bad words.
        if "sampler_type" in TorchLlmArgs.model_fields:
            arguments["sampler_type"] = "TRTLLMSampler"
        self.llm = LLM(model=self.model, skip_tokenizer_init=True, gather_generation_logits=True, **arguments)
        self.width = width

    def close(self) -> None:
        if self.llm is not None:
            self.llm.shutdown()
        self.llm = None
        self.width = 0

    def _submit(self, request: Json, row: Json, streaming: bool) -> Any:
        from tensorrt_llm import SamplingParams
        from tensorrt_llm.executor.request import LoRARequest

        beams = request["beams"]
        uid = row["adapter"]
        settings = request["sampling"]
        if request["logits"] == "context" and uid < 0 and self.width > 1:
            # A prompt's logits are the same under any width, and loading again takes far longer than scoring.
            beams = self.width
            settings = {key: value for key, value in settings.items() if key != "top_k"}
        self._load(beams)
        sampling = SamplingParams(
            max_tokens=request["max_new_tokens"],
            n=beams,
            best_of=beams,
            use_beam_search=beams > 1,
            detokenize=False,
            include_stop_str_in_output=True,
            return_context_logits=request["logits"] == "context",
            return_generation_logits=request["logits"] == "generation",
            stop=[str(word) for word in row["stop_words"]] or None,
            bad=[str(word) for word in row["bad_words"]] or None,
            **settings,
        )
        # The public fields take single tokens, or text. These hold the text's tokens; if they are renamed, it raises.
        sampling._stop_word_ids = row["stop_words"] or None
        sampling._bad_word_ids = row["bad_words"] or None
        adapter = LoRARequest(lora_name=str(uid), lora_int_id=uid, lora_path=self.adapters[uid]) if uid >= 0 else None
        return self.llm.generate_async(row["ids"], sampling_params=sampling, lora_request=adapter, streaming=streaming)

    def stream(self, request: Json, report: Report) -> Json:
        active = {index: iter(self._submit(request, row, True)) for index, row in enumerate(request["rows"])}
        answers: list[list[int]] = [[] for _ in active]
        while active:
            for index, steps in list(active.items()):
                if (step := next(steps, None)) is None:
                    del active[index]
                else:
                    answers[index] = list(step.outputs[0].token_ids)
            report(answers)
        return {"answers": [[answer] for answer in answers], "logits": []}

    def generate(self, request: Json) -> Json:
        wanted = request["logits"]
        results = [self._submit(request, row, False) for row in request["rows"]]
        for result in results:
            result.result()
        logits = [
            result.context_logits if wanted == "context" else result.outputs[0].generation_logits
            for result in (results if wanted else ())
        ]
        return {
            "answers": [[list(beam.token_ids) for beam in result.outputs] for result in results],
            "logits": [_save(f"logits-{index}", row) for index, row in enumerate(logits)],
        }


class Channel:
    """The pipes to the parent, moved off descriptors 0 and 1 so that no library or child process can touch them."""

    def __init__(self, leader: bool) -> None:
        self.requests: queue.Queue[Json | None] = queue.Queue()
        self._in = os.fdopen(os.dup(0), "rb")
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        with contextlib.suppress(OSError):
            os.setpgid(0, 0)
        # mpirun gives its stdin to the first rank alone, and ends the others when that one dies.
        if leader:
            threading.Thread(target=self._listen, args=(os.getcwd(),), daemon=True).start()

    def _listen(self, folder: str) -> None:
        for line in self._in:
            self.requests.put(request := json.loads(line))
            if request is None:
                return
        shutil.rmtree(folder, ignore_errors=True)
        self.die(1)

    def send(self, **reply: Any) -> None:
        self._out.write(f"{MARK}{json.dumps({'protocol': PROTOCOL, **reply})}\n")
        self._out.flush()

    def die(self, status: int) -> None:
        """Skips the exit handlers, which can wait for ever on an executor that has failed."""
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(status)


def serve(channel: Channel, backend: str, gpus: int, settings: Json) -> None:
    before = _used_mb(gpus)
    model = TensorRt(**settings) if backend == "tensorrt" else PyTorch(**settings)
    if model.rank == 0:
        channel.send(result={"memory_mb": _used_mb(gpus) - before})
        while (request := channel.requests.get()) is not None:
            if request["streaming"]:
                result = model.stream(request, lambda answers: channel.send(progress=answers))
            else:
                result = model.generate(request)
            channel.send(result=result | {"memory_mb": _used_mb(gpus) - before})
    model.close()


def main() -> None:
    script = os.path.abspath(__file__)
    # The neighbours of this file would shadow packages such as `build`.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(script)]
    os.chdir(sys.argv[1])
    job = json.loads(Path("job.json").read_bytes())
    os.environ.update(dict.fromkeys(_OFFLINE, "1") | job["environment"])
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    for cache in ("HF_DATASETS_CACHE", "HF_MODULES_CACHE"):
        os.environ[cache] = os.path.abspath(cache.lower())
    ranked = sys.argv[2:] == ["--ranked"]
    if job["launcher"] and not ranked:
        os.execvp(job["launcher"][0], [*job["launcher"], sys.executable, script, os.getcwd(), "--ranked"])
    rank = os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", "0")) if ranked else "0"
    channel = Channel(leader=rank == "0")
    try:
        if job["protocol"] != PROTOCOL:
            raise RuntimeError(f"The job speaks protocol {job['protocol']}, and this worker {PROTOCOL}.")
        if job["task"] == "run":
            serve(channel, **job["arguments"])
        else:
            tasks: Json = {task.__name__: task for task in (probe, load, convert, quantize, build, program)}
            channel.send(result=tasks[job["task"]](**job["arguments"]))
            channel.requests.get()
    except SystemExit as stop:
        channel.send(status=stop.code if isinstance(stop.code, int) else 1)
        channel.die(1)
    except Exception as error:
        traceback.print_exc()
        channel.send(error=f"{type(error).__name__}: {error}")
        channel.die(1)


if __name__ == "__main__":
    main()
