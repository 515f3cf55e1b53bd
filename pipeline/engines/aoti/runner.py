"""Runs the compiled programs. On a GPU, a whole decode step is one CUDA graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from pipeline import machine
from pipeline.engines.aoti.cache import KvCache
from pipeline.engines.aoti.cuda_graph import StepGraph
from pipeline.engines.aoti.described import lora_weights
from pipeline.engines.aoti.engine import Options
from pipeline.engines.aoti.entry import Entry, Rotation
from pipeline.engines.aoti.linears import in_order, place
from pipeline.engines.aoti.plan import (
    CHUNK,
    ENTRY_FILE,
    HEAD_FILE,
    Programs,
    Weights,
    layer_file,
    program_file,
)
from pipeline.engines.jobs import OpenJob, load_adapters
from pipeline.errors import ArtifactError, ConfigError, InputError, UnsupportedError
from pipeline.manifest import Manifest
from pipeline.models.lora import Adapter
from pipeline.runtime.runner import BASE, Runner
from pipeline.runtime.stepping import Stepper, SteppingRunner

_REBUILD = "Build it again here with `dvc repro`."


def open_runner(job: OpenJob[Options]) -> Runner:
    _check_machine(job.folder, job.manifest)
    if threads := job.options.thread_limit():
        torch.set_num_threads(threads)
    return SteppingRunner(AotiStepper(job), job.manifest, len(job.adapters))


def _check_machine(folder: Path, manifest: Manifest) -> None:
    """Native code for another torch or processor would crash rather than fail."""
    built = manifest.hardware
    torch_here = machine.version("torch")
    if manifest.toolchain["torch"] != torch_here:
        raise UnsupportedError(
            f"{folder} was compiled with torch {manifest.toolchain['torch']}, but this is torch {torch_here}.",
            f"Install that version. {_REBUILD}",
        )
    if built.device == "cuda":
        here = machine.gpus()[0] if machine.gpus() and torch.cuda.is_available() else None
        if here is None or str(here.sm) != built.sm:
            found = f"{here.name} (sm_{here.sm})" if here else "no usable GPU"
            raise UnsupportedError(
                f"{folder} was compiled for {built.name} (sm_{built.sm}), but this machine has {found}.", _REBUILD
            )
    elif lacking := built.extensions - machine.hardware("cpu").extensions:
        raise UnsupportedError(
            f"{folder} was compiled for {built.name}, but this processor lacks {', '.join(sorted(lacking))}.",
            _REBUILD,
        )


class AotiStepper(Stepper):
    def __init__(self, job: OpenJob[Options]) -> None:
        try:
            plan = Programs.parse(job.manifest.details, "details.")
        except ConfigError as error:
            raise ArtifactError(
                f"{job.folder} cannot be read by this Enginesmith: {error.problem}", _REBUILD
            ) from error
        setup = self._setup = plan.setup
        programs = {name: _load(job.folder / program_file(name)) for name in {*plan.prefill, *plan.decode, "head"}}
        self._prefill, self._decode = ([programs[name] for name in names] for names in (plan.prefill, plan.decode))
        model = self._model = job.manifest.model
        self._head = programs["head"]
        try:
            entry, head, *layers = (
                place(load_file(job.folder / name), setup)
                for name in (ENTRY_FILE, HEAD_FILE, *map(layer_file, range(len(plan.decode))))
            )
            self._cache = KvCache(model, setup)
        except torch.OutOfMemoryError as error:
            raise UnsupportedError(
                f"The weights and the cache of {job.folder} do not fit in the GPU's free memory.",
                "The cache holds engine.max_batch_size x engine.max_beam_width rows of engine.max_seq_len tokens: "
                "lower one, or set quantize.kv_cache=fp8.",
            ) from error
        self._entry = Entry(entry, head, model)
        self._rotations = Rotation.by_layer(model, setup.by_layer(model))
        self._head_weights = in_order(head)
        self._weights = _weights_by_adapter(job, plan, layers)
        self.eviction_obstacle = model.eviction_obstacle
        self.prompt_table = self._entry.takes_table
        self._span = torch.arange(setup.cache_shape[3], device=setup.device)
        self._graphs: dict[tuple[int, int], StepGraph] = {}
        self._pool = torch.cuda.graph_pool_handle() if setup.cuda else None
        self.start(1)

    def start(self, rows: int, adapter: int = BASE, table: np.ndarray | None = None) -> None:
        if table is not None and table.shape[1] != self._model.hidden:
            raise InputError(
                f"The prompt table has {table.shape[1]} columns; this model's embeddings have {self._model.hidden}.",
                "Use a table that was trained on this model.",
            )
        self._forget_guesses()
        self._cache.start(rows)
        self._adapter = adapter
        self._table = None if table is None or not len(table) else torch.tensor(table, device=self._setup.device)

    def extend(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        cache = self._cache
        if any(len(new) != 1 or new[0] >= self._model.vocab for new in tokens):
            last = [self._feed(row, new)[-1][-1:] for row, new in enumerate(tokens)]
            return self._logits(torch.cat(last)).cpu().numpy()
        positions = [cache.reserve(row, 1) for row in range(len(tokens))]
        inputs = [[new[0] for new in tokens], cache.slots, positions, [place + cache.shift for place in positions]]
        return self._replay(inputs) if self._setup.cuda else self._step(torch.tensor(inputs)).numpy()

    def extend_scoring(self, tokens: Sequence[int]) -> np.ndarray:
        return self.finish_scoring([tokens])

    def finish_scoring(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        chunks = (chunk for row, new in enumerate(tokens) for chunk in self._feed(row, new))
        return np.concatenate([self._logits(chunk).cpu().numpy() for chunk in chunks])

    def reorder(self, parents: Sequence[int]) -> None:
        self._forget_guesses()
        self._cache.reorder(parents)

    def evict(self, keep: int, drop: int) -> None:
        if not self.evicts:
            super().evict(keep, drop)
        self._forget_guesses()
        self._cache.evict(keep, drop, [rotation.frequencies for rotation in self._rotations])

    def memory_mb(self) -> float | None:
        return torch.cuda.max_memory_reserved() / 1e6 if self._setup.cuda else None

    def close(self) -> None:
        if self._setup.cuda:
            torch.cuda.synchronize()  # a guessed step may still be running
        # The graphs go first: they point into the programs and the tensors.
        for name in ("_graphs", "_prefill", "_decode", "_head", "_weights", "_head_weights", "_entry", "_cache"):
            vars(self).pop(name, None)
        if self._setup.cuda:
            torch.cuda.empty_cache()

    def _feed(self, row: int, tokens: Sequence[int]) -> list[Tensor]:
        """Prefill one row. Returns [new, hidden] for each chunk."""
        self._forget_guesses()
        cache = self._cache
        device = self._setup.device
        kept = []
        slot = torch.tensor([cache.slots[row]], device=device)
        for start in range(0, len(tokens), CHUNK):
            ids = torch.tensor(tokens[start : start + CHUNK], device=device)
            first = cache.reserve(row, len(ids))
            positions = torch.arange(first, first + len(ids), device=device)
            stream = self._entry.embed(ids, positions, self._table)[None, None]
            kept.append(self._layers(self._prefill, stream, ids, slot, positions[None], positions[None] + cache.shift))
        return kept

    def _step(self, inputs: Tensor) -> Tensor:
        """`inputs` is int64 [4, rows]: ids, slots, positions, and positions for RoPE."""
        ids, slots, positions, rope_positions = inputs.unbind()
        x = self._entry.embed(ids, positions, None)
        stream = torch.nn.functional.pad(x[None, :, None], (0, 0, 0, 0, 0, 0, 0, self._setup.parts - 1))
        return self._logits(self._layers(self._decode, stream, ids, slots, positions[:, None], rope_positions[:, None]))

    def _layers(
        self, programs: list[Any], stream: Tensor, ids: Tensor, slots: Tensor, positions: Tensor, rope_positions: Tensor
    ) -> Tensor:
        """Returns [rows * new, hidden]."""
        span = self._span[: 1 if self._setup.cuda else max(self._cache.lengths)]
        rotations = {rotation: rotation.at(rope_positions) for rotation in set(self._rotations)}
        own_inputs = self._entry.own_inputs(ids, stream[0])
        for layer, (program, weights) in enumerate(zip(programs, self._weights[self._adapter], strict=True)):
            inputs = [self._cache.layers[layer], slots, positions, rotations[self._rotations[layer]], span]
            (stream,) = program.run([stream, *inputs, *own_inputs[layer], *weights])  # see `LayerInputs`
        return stream.sum(0).flatten(0, 1)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._head.run([hidden, *self._head_weights])[0]

    def _replay(self, inputs: list[list[int]]) -> np.ndarray:
        key = (len(inputs[0]), self._adapter)
        if key not in self._graphs:
            self._graphs[key] = StepGraph(self._step, inputs, self._pool, room=self._setup.cache_shape[3])
        return self._graphs[key].run(inputs)

    def _forget_guesses(self) -> None:
        for graph in self._graphs.values():
            graph.restart()


def _load(package: Path) -> Any:
    """`aoti_load_package` would compile trial programs to learn the processor's extensions, so use what it wraps."""
    single_threaded = True
    runners = 1
    current_device = -1
    return torch._C._aoti.AOTIModelPackageLoader(str(package), "model", single_threaded, runners, current_device)


def _weights_by_adapter(job: OpenJob[Options], plan: Programs, layers: list[Weights]) -> dict[int, list[list[Tensor]]]:
    """For each uid, the weight inputs of each layer. The base model is an adapter of zeros."""
    if not job.adapters:
        return {BASE: [in_order(layer) for layer in layers]}
    decoder = job.manifest.model.described()
    adapters = [Adapter({}), *load_adapters(job.folder, decoder, job.adapters)]
    return {
        uid: [
            in_order(layer | lora_weights(decoder, adapter, index, plan.lora_ranks, plan.setup))
            for index, layer in enumerate(layers)
        ]
        for uid, adapter in enumerate(adapters, BASE)
    }
