"""The memory and the disk that each stage needs, from the shapes alone.

The factors are fitted to `benchmarks/memory.py`, which prints these estimates beside what it measures.
"""

from dataclasses import dataclass, replace
from typing import Any

from pipeline import machine
from pipeline.batch_sizes import (
    ANSWERED_PROMPTS,
    CALIBRATION_TOKENS,
    GRADIENT_TOKENS,
    RECORDING_TOKENS,
    ROUNDED_WEIGHTS,
)
from pipeline.engines.base import Target
from pipeline.engines.registry import engine
from pipeline.formats import FLOAT
from pipeline.memory import allowed_bytes, machine_bytes
from pipeline.models.features import Feature

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_PYTHON = 1e8
_TORCH = 1e9 if machine.torch_has_cuda() else 4.5e8  # with transformers
_MODELOPT = 2e8
_CUDA = 6e8  # on the host, once it is started
_PROMPT = 64  # tokens; the golden prompts are not encoded yet
_LOGITS_AT_ONCE = 2000  # rows, while three models are compared
_BLOCKS_LEFT_FREE = 2  # of its room, by an original that cannot keep them all
_ATTENDS_EAGERLY = {Feature.ATTENTION_SOFTCAP, Feature.LEARNED_SINKS}  # transformers then holds all scores


@dataclass(frozen=True, kw_only=True)
class Need:
    """Of one stage, in bytes."""

    memory: float = _PYTHON  # its resident peak
    elastic: float = 0  # the part of that which it can do without: mapped files, and blocks that it merely keeps
    model: float = 0  # the least resident memory while it runs the model in torch, and no engine
    gpu: float = 0
    disk: float = 0  # for its outputs
    scratch: float = 0  # on the disk, until it ends


def engine_bytes(target: Target[Any]) -> float:
    """Norms, biases and the tokenizer are left out."""
    model = target.model
    if target.recipe.method.search and (target.recipe.max_mb or target.recipe.max_kl):
        widest = model.parameters * 1.1
        return min(widest, 1e6 * target.recipe.max_mb) if target.recipe.max_mb else widest
    floats = 4 if target.options.strict and model.dtype == "float32" else 2
    table = model.vocab * model.hidden
    rounded = sum(_block_sizes(target))
    body = rounded * (target.recipe.scheme.bytes_per_weight or floats)
    head = table * (target.recipe.head_scheme.bytes_per_weight or floats)
    return body + head + (model.parameters - rounded - table) * floats


def _block_sizes(target: Target[Any]) -> list[float]:
    model = target.model
    body = model.parameters - model.vocab * model.hidden * (2 - model.tied)
    return [block.parameters(active=False) for block in model.blocks] or [body / model.layers] * model.layers


class Needs:
    """It has a method for each stage that needs more than Python does, by that stage's name."""

    def __init__(self, target: Target[Any]) -> None:
        self._target = target
        self._config = config = target.config
        self._model = model = target.model
        self._declared = engine(target.options.name)
        self._engine_device = self._declared.device(target.options)
        self._footprint = self._declared.footprint(target, engine_bytes(target))
        self._stored = _BYTES[model.dtype]
        self._block = max(_block_sizes(target))
        self._ends = model.parameters - sum(_block_sizes(target))
        self._head = model.vocab * model.hidden
        self._reference_device = _device(config.reference.device)
        self._reference_bytes = _BYTES[config.reference.dtype]
        self._passes = 1 + (len(config.lora.sources) if config.lora.mode == "runtime" else 0)

    def of(self, stage: str) -> Need:
        return getattr(self, stage, Need)()

    @property
    def baseline_fits(self) -> bool:
        """Whether transformers can hold the whole model beside the engine."""
        need = self._timed_in_turn()
        room = allowed_bytes(self._config.resources.max_memory_gb)
        return need.memory - need.elastic <= room and need.gpu <= (0.9 * gpu_bytes() or need.gpu)

    def download(self) -> Need:
        published = {"FP8": 1, "MXFP4": 0.6}.get(self._model.published_as or "", self._stored)
        return Need(disk=self._model.parameters * published)

    def tokenize(self) -> Need:
        return Need(memory=_TORCH)

    def calibrate(self) -> Need:
        recipe = self._target.recipe.without_head()
        computes = recipe.rounds or recipe.calibrated
        device = _device(self._config.quantize.device) if computes else "cpu"
        number = 4 if computes and device == "cpu" else self._stored
        calib = self._target.calibration
        tokens = calib.size * calib.length if recipe.calibrated else 0
        batch = min(tokens, max(CALIBRATION_TOKENS[device], calib.length))
        copies = 3.6 if recipe.method.clip else 2.4 if recipe.rounds else 1
        work = self._block * number * copies + 1.5 * self._activations(batch, calib.length, number)
        kept = number if recipe.rounds else self._stored
        per_weight = recipe.scheme.bytes_per_weight or kept
        if recipe.method.search:
            per_weight = sum(
                0.6 if one.weights == "int4" else 1.1 for one in self._declared.requirements(self._target).choices
            )
        if recipe.method.compensate:
            work = self._compensating(batch, calib.length, number, per_weight)
        need = self._in_torch(device, number, work, library=_MODELOPT * recipe.rounds)
        size = (sum(_block_sizes(self._target)) + self._ends * recipe.method.search) * per_weight + self._ends * kept
        return replace(need, disk=size, scratch=size + 2 * tokens * self._model.hidden * number)

    def _compensating(self, batch: int, length: int, number: int, per_weight: float) -> float:
        """GPTQ holds a block, a Hessian for each input, and a few copies of the matrix in hand and of its Hessian."""
        blocks = self._model.described().blocks
        hessians = max(sum(module.columns**2 for module in block.modules) for block in blocks) / 1.5  # siblings share
        widest = max(self._model.input_widths)
        largest = max(module.rows * module.columns for block in blocks for module in block.modules)
        rounding = 4 * (3 * max(widest**2, 2 * largest) + 5 * min(self._block, ROUNDED_WEIGHTS))
        work = (
            self._block * (number + per_weight)
            + 4 * hessians
            + max(rounding, 1.5 * self._activations(batch, length, number))
        )
        if not self._target.recipe.method.search:
            return work
        inputs = GRADIENT_TOKENS * self._model.hidden * self._model.layers * number
        backward = 2 * self._block * number + 3 * self._activations(GRADIENT_TOKENS, length, number)
        return max(work, inputs + self._ends * per_weight + max(backward, 4 * 5 * length * self._model.vocab))

    def quantize(self) -> Need:
        rounded = self._head * (self._target.recipe.head_scheme.bytes_per_weight or 0)
        mapped = 4 * self._head if self._target.recipe.head_scheme != FLOAT else 0
        memory = _TORCH + mapped + 2 * rounded
        if self._target.recipe.method.search:
            chosen = engine_bytes(self._target)
            memory = _TORCH + 3 * max(rounded, self._block)
            return Need(memory=memory, model=memory, disk=chosen + 4 * self._ends, scratch=chosen)
        return Need(memory=memory, elastic=mapped, model=memory - mapped, disk=rounded)

    def record(self) -> Need:
        if not self._config.reference.enabled:
            return Need(memory=_TORCH)
        settings = self._config.evaluate
        states = 4 * self._model.hidden * settings.size * settings.length * self._passes
        need = self._original(max(RECORDING_TOKENS, settings.length), settings.length)
        return replace(need, disk=self._head * self._stored + states, scratch=2 * states)

    def reference(self) -> Need:
        golden = self._config.golden
        beams = max(beams for _, beams in golden.cases)
        return self._answering(ANSWERED_PROMPTS * beams, _PROMPT + golden.max_new_tokens)

    def task_reference(self) -> Need:
        return self._answering(ANSWERED_PROMPTS, self._task_tokens) if self._config.tasks.sources else Need()

    def build(self) -> Need:
        writing = _TORCH + 2 * self._head + self._block * 2
        running = self._running(1, 8, beside=_TORCH)
        size = engine_bytes(self._target)
        return replace(running, memory=max(running.memory, writing), disk=size, scratch=size)

    def golden(self) -> Need:
        golden = self._config.golden
        return self._running(max(size * beams for size, beams in golden.cases), _PROMPT + golden.max_new_tokens)

    def evaluate(self) -> Need:
        settings = self._config.evaluate
        longest = self._target.limits.max_seq_len
        far = longest if settings.far_length == "auto" else min(settings.far_length, longest)
        tokens = max(far, settings.length, min(512, longest))
        running = self._running(1, tokens, beside=_TORCH + 4 * _LOGITS_AT_ONCE * self._model.vocab)
        if not self._config.reference.enabled:
            return running
        simulating = self._original(max(RECORDING_TOKENS, tokens), tokens, checked=self._head * 4)
        states = 4 * self._model.hidden * (settings.size * settings.length + far) * self._passes
        memory = max(running.memory, simulating.memory)
        least = max(running.memory - running.elastic, simulating.memory - simulating.elastic)
        gpu = max(running.gpu, simulating.gpu)
        scratch = 4 * self._head + 3 * states
        return Need(memory=memory, elastic=memory - least, model=simulating.model, gpu=gpu, scratch=scratch)

    def tasks(self) -> Need:
        rows = self._target.limits.max_batch_size
        return self._running(rows, self._task_tokens) if self._config.tasks.sources else Need()

    def benchmark(self) -> Need:
        with_baseline = self._config.benchmark.baseline and self._config.reference.enabled and self.baseline_fits
        return self._timed_in_turn() if with_baseline else self._timed()

    @property
    def _task_tokens(self) -> int:
        return min(512, self._target.limits.max_seq_len)

    def _timed(self) -> Need:
        settings = self._config.benchmark
        return self._running(settings.batch_size, settings.prompt_tokens + settings.new_tokens)

    def _timed_in_turn(self) -> Need:
        need = self._timed()
        if self._engine_device == "cuda" and machine.torch_has_cuda():
            return replace(need, gpu=need.gpu + 2 * self._model.parameters)
        mapped = self._model.parameters * 2 * (self._stored == 2)  # the source, while it is converted
        memory = need.memory + _TORCH + 4 * self._model.parameters + mapped
        return replace(need, memory=memory, elastic=need.elastic + mapped)

    def _original(self, batch: int, length: int, *, checked: float = 0, held: float = 0) -> Need:
        """`checked` is held at one time instead of a block, and `held` beside it."""
        number = self._reference_bytes
        work = 1.5 * self._block * number + self._activations(batch, length, number) + held
        return self._in_torch(self._reference_device, number, max(work, checked))

    def _answering(self, rows: int, tokens: int) -> Need:
        """The original model keeps as many blocks as it may."""
        if not self._config.reference.enabled:
            return Need(memory=_TORCH)
        cache = rows * tokens * self._model.cache_width * self._reference_bytes
        need = self._original(rows * _PROMPT, tokens, held=cache + 4 * 8 * rows * self._model.vocab)
        if self._reference_device == "cuda":
            return need
        block = self._block * self._reference_bytes
        whole = need.memory + sum(_block_sizes(self._target)) * self._reference_bytes - block
        room = min(allowed_bytes(self._config.resources.max_memory_gb), machine_bytes())
        memory = max(need.memory, min(whole, room - _BLOCKS_LEFT_FREE * block))
        return replace(need, memory=memory, elastic=need.elastic + memory - need.memory)

    def _in_torch(self, device: str, number: int, work: float, library: float = 0) -> Need:
        """The ends stay loaded, in numbers of that many bytes. `work` is what a block needs at most."""
        ends = self._ends * number
        mapped = self._ends * self._stored
        if device == "cuda":
            converted = ends if number != self._stored else 0  # on the host, before it is moved
            memory = _TORCH + _CUDA + library + max(mapped + converted, 2 * self._block * number)
            return Need(memory=memory, elastic=mapped / 2, model=memory - mapped / 2, gpu=1.1 * (ends + work))
        memory = _TORCH + ends + max(library + work, mapped)
        return Need(memory=memory, model=memory)

    def _activations(self, tokens: int, length: int, number: int) -> float:
        """Of one block, for a batch of so many tokens in rows of `length`."""
        model = self._model
        widest = max(model.input_widths | {model.hidden})
        scores = 3 * 4 * tokens * length * model.hidden / 128 if model.features & _ATTENDS_EAGERLY else 0
        return tokens * number * (3 * widest + 8 * model.hidden) + scores

    def _running(self, rows: int, tokens: int, beside: float = 0) -> Need:
        """The engine, with a text of so many tokens in each row."""
        footprint = self._footprint
        limits = self._target.limits
        reserved = limits.max_seq_len * limits.max_batch_size * limits.max_beam_width
        cached = reserved if footprint.reserves_cache else 1.5 * rows * tokens  # a cache that grows is copied
        work = self._activations(min(rows * tokens, 256), 0, 4) + 4 * (rows + 256) * self._model.vocab
        held = footprint.weights + cached * self._model.cache_width * footprint.cache_number + work
        host = beside + footprint.library + footprint.mapped
        if self._engine_device == "cuda":
            return Need(memory=host, gpu=held / self._declared.gpus(self._target.options))
        return Need(memory=host + held, elastic=footprint.mapped)


def gpu_bytes() -> float:
    """Of one GPU; 0 if there is none."""
    return machine.gpus()[0].memory_mb * 1e6 if machine.gpus() else 0


def _device(setting: str) -> str:
    return machine.torch_device(setting, "") if setting == "auto" else setting
