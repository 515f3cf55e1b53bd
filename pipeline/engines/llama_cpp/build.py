"""Writes the GGUF file, and one more for each run-time adapter."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import torch

from pipeline.checkpoints.reader import Checkpoint
from pipeline.console import log, track, working
from pipeline.engines.jobs import BuildJob
from pipeline.engines.llama_cpp.adapters import convert_adapters, keep_gains
from pipeline.engines.llama_cpp.engine import ADAPTER_FILE, MODEL_FILE, Options
from pipeline.engines.llama_cpp.folding import RowGains
from pipeline.engines.llama_cpp.importance import importance_matrix
from pipeline.engines.llama_cpp.layout import LAYOUTS, require_head, rounds_yarn_ramp
from pipeline.engines.llama_cpp.library import Model, quantize, tensor_types, thread_count
from pipeline.engines.llama_cpp.metadata import rope_divisors, write_metadata
from pipeline.engines.llama_cpp.names import (
    LAYER_EMBEDDING,
    LAYER_PROJECTION,
    ROUTED,
    ROUTER,
    TENSORS,
    linear_names,
    norm_name,
)
from pipeline.engines.llama_cpp.tensors import TYPES, add_floats, add_linear, writing
from pipeline.engines.llama_cpp.vocabulary import Vocabulary
from pipeline.formats import FLOAT
from pipeline.models.pieces import Norm


def build(job: BuildJob[Options]) -> dict[str, Any]:
    options = job.options
    path = job.output / MODEL_FILE
    checkpoint = Checkpoint(job.checkpoint)
    decoder = checkpoint.model.described()
    require_head(decoder)  # again, since the weights or a merged adapter may have untied the head
    if rounds_yarn_ramp(decoder):
        log.warning("llama.cpp rounds the ends of this model's yarn ramp. What that costs is part of engine.kl.")
    gains = RowGains.of(checkpoint)
    vocabulary = Vocabulary(job.tokenizer, decoder.vocab, job.info.end_ids)
    if options.gguf_type is None:
        _write_model(path, checkpoint, gains, vocabulary, options.float_type)
    else:
        with tempfile.TemporaryDirectory(dir=job.output) as scratch:
            _write_model(Path(scratch, MODEL_FILE), checkpoint, gains, vocabulary, options.float_type)
            with working(f"Quantizing to {options.gguf_type} with llama.cpp"):
                threads = thread_count(options.thread_limit())
                importance = importance_matrix(checkpoint, gains) if checkpoint.info.recipe.importance else {}
                # The kernel of llama.cpp's usual head rounds 256 inputs to one scale, which costs GPT-2 a KL of 0.33.
                quantize(
                    Path(scratch, MODEL_FILE),
                    path,
                    options.gguf_type,
                    importance,
                    threads,
                    float_head=decoder.head_outliers,
                )
    if job.adapters:
        keep_gains(gains, job.output)
        files = [folder / ADAPTER_FILE for folder in job.adapters]
        convert_adapters(job.output, decoder, job.adapters, files, options.float_type)
    with Model(path, vocab_only=True) as model:
        findings = vocabulary.check(model)
    return {
        "architecture": LAYOUTS[decoder.family].name,
        "tensor_types": tensor_types(path),
        "kv_cache_type": options.float_type,
        "flash_attention": options.flash,
        "tokenizer": findings,
    }


def _write_model(path: Path, checkpoint: Checkpoint, gains: RowGains, vocabulary: Vocabulary, float_type: str) -> None:
    info = checkpoint.info
    decoder = info.model.described()
    layout = LAYOUTS[decoder.family]
    kinds = Counter(scheme.weights for scheme in info.schemes.values())
    mostly = float_type if info.recipe.scheme == FLOAT else TYPES[kinds.most_common(1)[0][0]]
    with writing(path, layout.name) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(vocabulary.model_name(info.origin.source.rpartition("/")[2]))
        if info.origin.license:
            writer.add_license(info.origin.license)
        _write_sampling(writer, info.sampling)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if mostly == "F32" else f"MOSTLY_{mostly}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        write_metadata(writer, decoder)
        vocabulary.write(writer)
        _write_weights(writer, checkpoint, gains, float_type)


def _write_sampling(writer: gguf.GGUFWriter, defaults: dict[str, float]) -> None:
    adders: dict[str, Any] = {
        "temperature": writer.add_sampling_temp,
        "top_k": lambda value: writer.add_sampling_top_k(int(value)),
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for key, value in defaults.items():
        adders[key](value)


def _write_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, gains: RowGains, float_type: str) -> None:
    decoder = checkpoint.model.described()
    layout = LAYOUTS[decoder.family]
    if divisors := rope_divisors(decoder):
        for name in layout.rope_tensors:
            add_floats(writer, f"{name}.weight", torch.tensor(divisors))
    add_linear(writer, "token_embd", checkpoint.embedding(), float_type)
    if decoder.positions:
        add_linear(writer, "position_embd", checkpoint.module(decoder.positions), "F32")
    if inputs := decoder.layer_inputs:
        add_linear(writer, LAYER_EMBEDDING, checkpoint.module(inputs.embedding), float_type)
        add_linear(writer, LAYER_PROJECTION, checkpoint.module(inputs.projection.module), float_type)
        add_floats(writer, "per_layer_proj_norm.weight", checkpoint.norm(inputs.norm)[0])
    for layer in track(range(decoder.layers), "Writing layers"):
        _write_block(writer, checkpoint, gains, layer, float_type)
    for part, tensor in _norm_tensors(checkpoint, decoder.final_norm).items():
        add_floats(writer, f"{norm_name(layout, 'final_norm')}.{part}", tensor)
    if not decoder.tied or "output" in layout.required:
        add_linear(writer, "output", checkpoint.head(), float_type)


def _write_block(writer: gguf.GGUFWriter, checkpoint: Checkpoint, gains: RowGains, layer: int, float_type: str) -> None:
    layout = LAYOUTS[gains.decoder.family]
    block = gains.decoder.blocks[layer]
    for role, norm in block.norms.items():
        for part, tensor in _norm_tensors(checkpoint, norm).items():
            add_floats(writer, f"blk.{layer}.{norm_name(layout, role)}.{part}", gains.norm(tensor, role, layer))
    for role, name in block.tensors.items():
        add_floats(writer, f"blk.{layer}.{TENSORS[role]}", gains.tensor(checkpoint.tensor(name).float(), role, layer))
    for role, name in linear_names(layout, block).items():
        projections = block.linears[role]
        stored = gains.linear(checkpoint.linear(projections), role, layer)
        add_linear(writer, f"blk.{layer}.{name}", stored, "F32" if projections.parts[0].keep_float else float_type)
    if experts := block.experts:
        add_linear(writer, f"blk.{layer}.{ROUTER}", checkpoint.module(experts.router.scores.module), "F32")
        for role, stored in checkpoint.routed(experts).items():
            add_linear(writer, f"blk.{layer}.{ROUTED[role]}", stored, float_type, experts.count)


def _norm_tensors(checkpoint: Checkpoint, norm: Norm) -> dict[str, torch.Tensor]:
    if not norm.weighted:
        return {}
    weight, bias = checkpoint.norm(norm)
    return {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
