"""Writes the weights one layer at a time, and compiles a program for each kind of layer."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pipeline.checkpoints.reader import Checkpoint
from pipeline.console import track
from pipeline.engines.aoti.compiling import Compiler
from pipeline.engines.aoti.described import DescribedModel, lora_ranks, lora_weights
from pipeline.engines.aoti.engine import Options, require_compiler
from pipeline.engines.aoti.plan import ENTRY_FILE, HEAD_FILE, Programs, Setup, Weights, layer_file
from pipeline.engines.jobs import BuildJob, load_adapters
from pipeline.formats import FLOAT, Quantization
from pipeline.models.decoder import Decoder
from pipeline.models.lora import Adapter


def build(job: BuildJob[Options]) -> dict[str, Any]:
    require_compiler()
    checkpoint = Checkpoint(job.checkpoint)
    model = job.info.model
    recipe = job.info.recipe
    device = job.options.resolved_device
    dtype = job.options.compute_type(model)
    units: Any
    ranks: dict[str, int] = {}
    if isinstance(model, Decoder):
        units = DescribedModel(checkpoint, getattr(torch, dtype))
        ranks = lora_ranks(model, load_adapters(job.output, model, job.adapters))
    else:
        from pipeline.engines.aoti.traced import TracedModel

        units = TracedModel(checkpoint, getattr(torch, dtype), job.limits.max_seq_len)
    slots = job.limits.max_batch_size * job.limits.max_beam_width
    setup = Setup(
        device=device,
        dtype=dtype,
        fp8_cache=recipe.kv_cache == "fp8",
        cache_shape=(2, slots, units.kv_heads, job.limits.max_seq_len, units.head_dim),
        parts=1,
    )
    if setup.cuda and isinstance(model, Decoder):
        setup = replace(setup, parts=8 if recipe.group_size and not setup.few_rows else 4)
    setups = setup.by_layer(model)
    compiler = Compiler(job.output, setup, model.hidden)
    programs = []
    types = _write(job.output / ENTRY_FILE, units.entry())
    for layer in track(range(model.layers), "Writing layers"):
        unit = units.layer(layer)
        types += _write(job.output / layer_file(layer), unit.tensors)
        lora = lora_weights(model.described(), Adapter({}), layer, ranks, setup) if ranks else {}
        programs.append(compiler.layer(unit, lora, setups[layer]))
    head = units.head()
    types += _write(job.output / HEAD_FILE, head.tensors)
    compiler.head(head)
    prefill, decode = zip(*programs, strict=True)
    emulated = _emulated(recipe, setup)
    return Programs(
        setup=setup, prefill=prefill, decode=decode, lora_ranks=ranks, tensor_types=dict(types), emulated=emulated
    ).plain()


def _write(path: Path, tensors: Weights) -> Counter[str]:
    """Returns how many matrices of each type there were."""
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    types = (str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items() if name.endswith(".values"))
    return Counter("int4" if name == "uint8" else name for name in types)


def _emulated(recipe: Quantization, setup: Setup) -> tuple[str, ...]:
    notes = {
        f"Quantized weights are expanded to {setup.dtype} when the engine opens.": (
            not setup.cuda and (recipe.scheme, recipe.head_scheme) != (FLOAT, FLOAT)
        ),
        f"Activations are rounded to FP8, but multiplied in {setup.dtype}.": (
            recipe.scheme.inputs == "fp8" and (not setup.cuda or setup.dtype == "float32")
        ),
        f"Keys and values are rounded to FP8, but kept in {setup.dtype}.": setup.fp8_cache and not setup.cuda,
    }
    return tuple(note for note, applies in notes.items() if applies)
