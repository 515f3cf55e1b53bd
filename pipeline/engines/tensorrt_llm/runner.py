"""The Runner of both backends. TensorRT-LLM decodes for itself, in the worker; this makes its answers ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pipeline.console import working
from pipeline.engines.jobs import OpenJob, load_adapters
from pipeline.engines.tensorrt_llm.adapters import Slots, check_fit, known_fault, write_adapters
from pipeline.engines.tensorrt_llm.client import Worker
from pipeline.engines.tensorrt_llm.install import INSTALL, find_install
from pipeline.engines.tensorrt_llm.options import SERVE_CONFIG, Options, cache_tokens
from pipeline.errors import ArtifactError, InputError, NoLogitsError, UnsupportedError
from pipeline.runtime.decoding import ends_with
from pipeline.runtime.runner import BASE, Completion, OnTokens, Prompt, Runner, Sampling, Stop, require_finite

_NO_END = -1

Words = Sequence[Sequence[int]]


def open_runner(job: OpenJob[Options]) -> Runner:
    _check_install(job)
    worker = Worker(job.options.command, strict=job.options.strict)
    try:
        return TensorRtLlmRunner(job, worker)
    except BaseException:
        worker.close()
        raise


def _check_install(job: OpenJob[Options]) -> None:
    """On another version or GPU a serialized engine only says that it cannot be deserialized."""
    found = find_install(job.options)
    manifest = job.manifest
    remedy = f"Rebuild it here with `dvc repro`, or install what it was built with (see `{INSTALL}`)."
    if manifest.details["backend"] not in found.backends:
        raise UnsupportedError(
            f"{job.folder} needs the {manifest.details['backend']} backend, which TensorRT-LLM {found.version} lacks.",
            remedy,
        )
    if manifest.details["backend"] == "tensorrt":
        facts = {
            name: (manifest.toolchain.get(name), found.versions.get(name)) for name in ("tensorrt_llm", "tensorrt")
        }
        for name, (built, here) in (facts | {"SM": (manifest.hardware.sm, str(found.gpus[0].sm))}).items():
            if built != here:
                raise UnsupportedError(f"{job.folder} was built for {name} {built}; this machine has {here}.", remedy)


def _adapter_folders(job: OpenJob[Options], scratch: Path) -> list[str]:
    if not job.adapters:
        return []
    model = job.manifest.model.described()
    slots = Slots.parse(job.manifest.details["lora"])
    adapters = load_adapters(job.folder, model, job.adapters)
    for adapter, source in zip(adapters, job.adapters, strict=True):
        check_fit(adapter, source, model, slots)
    return [str(folder) for folder in write_adapters(adapters, model, slots, scratch / "lora")]


def _adapter_fault(job: OpenJob[Options]) -> str | None:
    """`build` refuses these, but the folder may be from an earlier release, or have met another TensorRT-LLM."""
    if not job.adapters:
        return None
    model = job.manifest.model.described()
    slots = Slots.parse(job.manifest.details["lora"])
    backend = job.manifest.details["backend"]
    if backend == "tensorrt" and slots.unpaired(model, job.manifest.recipe.format):
        return "This engine was built so that TensorRT-LLM drops the adapter of its gate and up projections."
    return known_fault(slots.roles, model, backend, find_install(job.options))


class TensorRtLlmRunner(Runner):
    def __init__(self, job: OpenJob[Options], worker: Worker) -> None:
        manifest = job.manifest
        options = job.options
        limits = job.manifest.limits
        self._virtual_tokens = options.max_prompt_embedding_table_size // limits.max_batch_size
        super().__init__(
            limits,
            manifest.vocab_size,
            manifest.end_ids,
            adapters=len(job.adapters),
            prompt_table=self._virtual_tokens > 0,
        )
        self.worker = worker
        self._scores = options.context_logits
        self._hidden = manifest.model.hidden
        backend = manifest.details["backend"]
        ranks = options.world_size
        self._adapter_fault = _adapter_fault(job)
        self._staged = backend == "tensorrt" and options.pipeline_parallel > 1
        # The pytorch backend lists an adapter once for each request, and its kernel wants one for each beam.
        self.adapter_beams = backend == "tensorrt"
        model = str((job.folder / backend).resolve())
        adapters = _adapter_folders(job, worker.folder)
        settings: dict[str, Any]
        if backend == "tensorrt":
            arguments = {
                "engine_dir": model,
                "lora_dir": adapters or None,
                "max_tokens_in_paged_kv_cache": cache_tokens(limits, limits.max_beam_width),
                "gather_generation_logits": True,
            }
            settings = {"world_size": ranks, "arguments": arguments}
        else:
            arguments = yaml.safe_load((job.folder / SERVE_CONFIG).read_bytes())
            if adapters:
                arguments["lora_config"] |= {"max_loras": len(adapters), "max_cpu_loras": len(adapters)}
            settings = {"model": model, "adapters": adapters, "arguments": arguments}
            settings["cache_tokens"] = cache_tokens(limits, 1)
        launcher = [*options.mpirun, "-n", str(ranks)] if backend == "tensorrt" and ranks > 1 else []
        with working("Loading the engine into TensorRT-LLM"):
            loaded = worker.start("run", {"backend": backend, "gpus": ranks, "settings": settings}, launcher)
        self._memory_mb: float = loaded["memory_mb"]

    def close(self) -> None:
        self.worker.close()

    def memory_mb(self) -> float | None:
        return self._memory_mb

    def check_prompt(self, prompt: Prompt, label: str, new_tokens: int = 0) -> None:
        super().check_prompt(prompt, label, new_tokens)
        if prompt.adapter != BASE and self._adapter_fault:
            raise UnsupportedError(self._adapter_fault, "Rebuild it with `dvc repro`, or with lora.mode=merged.")
        if prompt.virtual is None:
            return
        if prompt.virtual.shape[1:] != (self._hidden,):
            raise InputError(
                f"{label} has a prompt table of shape {prompt.virtual.shape}; the model's width is {self._hidden}.",
                "Use a table that was trained on this model.",
            )
        if (count := len(prompt.virtual)) > self._virtual_tokens:
            raise InputError(
                f"{label} has {count} virtual tokens; the engine takes {self._virtual_tokens} for each prompt.",
                f"Rebuild with engine.max_prompt_embedding_table_size={count * self.limits.max_batch_size}.",
            )

    def _score(self, prompt: Prompt) -> np.ndarray:
        if not self._scores:
            raise NoLogitsError("This engine was built without context logits.", "Set engine.context_logits=true.")
        # One prompt at a time: ModelRunnerCpp cuts the context logits of a ragged batch in the wrong places.
        request = self._request([prompt], Sampling(max_new_tokens=1, ignore_end=True)) | {"logits": "context"}
        return self._logits(self._ask(request)["logits"][0], prompt.length)[-len(prompt.ids) :]

    def _generate(self, prompts: Sequence[Prompt], sampling: Sampling, on_tokens: OnTokens | None) -> list[Completion]:
        if on_tokens and sampling.keep_logits:
            raise UnsupportedError("TensorRT-LLM cannot combine streaming with logits output.", "Ask for one of them.")
        if sampling.keep_logits and self._staged:
            raise NoLogitsError(
                "The tensorrt backend waits for ever for logits when engine.pipeline_parallel is above 1.",
                "Use engine.tensor_parallel, or engine.backend=pytorch.",
            )
        tails = self._tails(sampling)
        told = [0] * len(prompts)

        stop: list[Stop] = []  # the worker cannot drop a request, so this waits for its end

        def report(answers: list[list[int]]) -> None:
            for row, answer in enumerate(_cut(answer, tails, told[row]) for row, answer in enumerate(answers)):
                if on_tokens and len(answer) > told[row] and not stop:
                    told[row] = len(answer)
                    try:
                        on_tokens(row, answer)
                    except Stop as asked:
                        stop.append(asked)

        result = self._ask(self._request(prompts, sampling) | {"streaming": bool(on_tokens)}, report)
        if stop:
            raise stop[0]
        completions = []
        for row, beams in enumerate(result["answers"]):
            answers = [self._finish(beam, sampling) for beam in beams]
            logits = None
            if sampling.keep_logits:
                logits = require_finite(np.array(self._logits(result["logits"][row], len(answers[0]))))
            completions.append(Completion(answers, logits))
        return completions

    def _tails(self, sampling: Sampling) -> Words:
        return [*sampling.stop_words, *(() if sampling.ignore_end else ((end,) for end in self.end_ids))]

    def _request(self, prompts: Sequence[Prompt], sampling: Sampling) -> dict[str, Any]:
        """TensorRT-LLM knows one end token, and drops it with its logits, but it keeps a stop word.

        So end tokens go as stop words. Only beam search, which ranks ended beams apart, is told of the first.
        """
        searching = sampling.num_beams > 1
        end = self.end_ids[0] if searching and not sampling.ignore_end else _NO_END
        settings: dict[str, Any] = {"end_id": end, "pad_id": self.end_ids[0]}
        if sampling.repetition_penalty != 1:
            settings["repetition_penalty"] = float(sampling.repetition_penalty)
        if searching:
            settings |= {"length_penalty": float(sampling.length_penalty), "early_stopping": 0}
        elif sampling.greedy:
            settings["top_k"] = 1
        else:
            settings |= {"top_k": sampling.top_k, "top_p": float(sampling.top_p or 1)}
            settings |= {"temperature": float(sampling.temperature), "seed": sampling.seed}
        stops = [list(map(int, tail)) for tail in self._tails(sampling) if tuple(tail) != (end,)]
        rows = [
            {
                "ids": [*range(self.vocab_size, self.vocab_size + prompt.length - len(prompt.ids))]
                + [int(token) for token in prompt.ids],
                "adapter": prompt.adapter,
                # It would also stop at a word that begins in the prompt. Such a word is left to `_cut`.
                "stop_words": [
                    word for word in stops if not any(ends_with(prompt.ids, word[:n]) for n in range(1, len(word)))
                ],
                "bad_words": [list(map(int, word)) for word in sampling.bad_words],
            }
            for prompt in prompts
        ]
        return {
            "rows": rows,
            "table": self._write_table(prompts),
            "max_new_tokens": sampling.max_new_tokens,
            "beams": sampling.num_beams,
            "sampling": settings,
            "streaming": False,
            "logits": "generation" if sampling.keep_logits else None,
        }

    def _write_table(self, prompts: Sequence[Prompt]) -> str | None:
        """[rows, virtual tokens, hidden]: each row is a task of its own."""
        if not (longest := max(prompt.length - len(prompt.ids) for prompt in prompts)):
            return None
        table = np.zeros((len(prompts), longest, self._hidden), np.float32)
        for row, prompt in enumerate(prompts):
            if prompt.virtual is not None:
                table[row, : len(prompt.virtual)] = prompt.virtual
        np.save(self.worker.folder / "table.npy", table)
        return "table.npy"

    def _ask(self, request: dict[str, Any], report: Any = None) -> dict[str, Any]:
        result = self.worker.ask(request, report)
        self._memory_mb = max(self._memory_mb, result["memory_mb"])
        return result

    def _logits(self, name: str, rows: int) -> np.ndarray:
        """A memory map, without the padding that tensor parallelism gives the vocabulary and a batch the steps."""
        logits = np.load(self.worker.folder / name, mmap_mode="c")
        # The map keeps its content, and the next request gets a file of its own.
        (self.worker.folder / name).unlink()
        if logits.ndim != 2 or len(logits) < rows or logits.shape[1] < self.vocab_size:
            raise ArtifactError(
                f"TensorRT-LLM returned logits of shape {logits.shape}, not ({rows}, {self.vocab_size}).",
                f"Use the version that `{INSTALL}` installs.",
            )
        return logits[:rows, : self.vocab_size]

    def _finish(self, beam: list[int], sampling: Sampling) -> list[int]:
        tails = self._tails(sampling)
        answer = _cut(beam, tails)
        if len(answer) >= sampling.max_new_tokens or any(ends_with(answer, tail) for tail in tails):
            return answer
        if sampling.num_beams > 1 and not sampling.ignore_end:
            return [*answer, self.end_ids[0]]
        raise ArtifactError(
            f"TensorRT-LLM stopped after {len(answer)} of {sampling.max_new_tokens} tokens, at no end token.",
            "It does so when the KV cache does not fit. Free the GPU, or lower engine.max_seq_len.",
        )


def _cut(answer: list[int], tails: Words, start: int = 1) -> list[int]:
    """Up to and including the first tail that ends at or after `start` tokens."""
    longest = max(map(len, tails), default=0)
    for size in range(max(start, 1), len(answer)):
        if any(ends_with(answer[max(0, size - longest) : size], tail) for tail in tails):
            return answer[:size]
    return answer
