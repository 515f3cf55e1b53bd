"""Writes the GGUF file, and one more for each run-time adapter."""

import math
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch

from pipeline.console import track, working
from pipeline.engines.building import BuildJob
from pipeline.engines.llama_cpp.adapters import convert_adapters, keep_folds
from pipeline.engines.llama_cpp.folding import Folds
from pipeline.engines.llama_cpp.layout import LAYOUTS, Layout, context_length
from pipeline.engines.llama_cpp.library import ADAPTER_FILE, MODEL_FILE, Model, quantize, tensor_types, thread_count
from pipeline.engines.llama_cpp.options import Options
from pipeline.engines.llama_cpp.tensors import add_floats, add_linear, writing
from pipeline.engines.llama_cpp.vocabulary import Vocabulary
from pipeline.models.architecture import Architecture
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.rope import Rope

_NORMS = {"attn_norm": "attn_norm", "q_norm": "attn_q_norm", "k_norm": "attn_k_norm", "mlp_norm": "ffn_norm"}
_FILE_TYPES = {"int8": "Q8_0", "int4": "Q4_0", "int4_awq": "Q4_0"}


def build(job: BuildJob[Options]) -> dict[str, Any]:
    checkpoint, options, path = Checkpoint(job.checkpoint), job.options, job.output / MODEL_FILE
    arch, folds = checkpoint.arch, Folds.of(checkpoint)
    vocabulary = Vocabulary(job.tokenizer, arch.vocab, job.info.end_ids)
    if options.gguf_type is None:
        _write_model(path, checkpoint, folds, vocabulary, options.float_type)
    else:
        with tempfile.TemporaryDirectory(dir=job.output) as scratch:
            _write_model(Path(scratch, MODEL_FILE), checkpoint, folds, vocabulary, options.float_type)
            with working(f"Quantizing to {options.gguf_type} with llama.cpp"):
                quantize(Path(scratch, MODEL_FILE), path, options.gguf_type, thread_count(options.threads))
    if job.adapters:
        keep_folds(folds, job.output)
        files = [folder / ADAPTER_FILE for folder in job.adapters]
        convert_adapters(job.output, job.info.model_config, job.adapters, files, options.float_type)
    with Model(path, vocab_only=True) as model:
        findings = vocabulary.check(model)
    return {
        "architecture": LAYOUTS[arch.family].name,
        "tensor_types": tensor_types(path),
        "kv_cache_type": options.float_type,
        "flash_attention": options.flash,
        "tokenizer": findings,
    }


def _write_model(path: Path, checkpoint: Checkpoint, folds: Folds, vocabulary: Vocabulary, float_type: str) -> None:
    arch, info = checkpoint.arch, checkpoint.info
    layout, mostly = LAYOUTS[arch.family], _FILE_TYPES.get(info.recipe.format, float_type)
    with writing(path, layout.name) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(vocabulary.model_name(info.origin.source.rpartition("/")[2]))
        if info.origin.license:
            writer.add_license(info.origin.license)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if mostly == "F32" else f"MOSTLY_{mostly}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_sizes(writer, arch)
        if arch.rope:
            _write_rope(writer, arch.rope, layout)
        vocabulary.write(writer)
        _write_weights(writer, checkpoint, folds, float_type)


def _write_sizes(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    writer.add_vocab_size(arch.vocab)
    writer.add_context_length(context_length(arch))
    writer.add_block_count(arch.layers)
    writer.add_embedding_length(arch.hidden)
    writer.add_feed_forward_length(arch.ffn)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_dim)
    writer.add_value_length(arch.head_dim)
    (writer.add_layer_norm_eps if arch.norm == "layer" else writer.add_layer_norm_rms_eps)(arch.eps)


def _write_rope(writer: gguf.GGUFWriter, rope: Rope, layout: Layout) -> None:
    """The frequencies alone. The magnitude is in the query weights; see `folding.py`."""
    writer.add_rope_dimension_count(rope.dims)
    writer.add_rope_freq_base(rope.theta)
    if set(rope.slowdown) == {1.0}:
        return
    if rope.kind != "linear" and layout.rope_tensors:
        for name in layout.rope_tensors:
            add_floats(writer, f"{name}.weight", torch.tensor(rope.slowdown))
        return
    factor = rope.parameters["factor"]
    writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
    writer.add_rope_scaling_factor(factor)
    if rope.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.parameters["original_max_position_embeddings"])
        # This cancels the magnitude that llama.cpp derives from the factor.
        writer.add_rope_scaling_attn_factors(1 / (1 + 0.1 * math.log(max(factor, 1))))


def _write_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, folds: Folds, float_type: str) -> None:
    arch = checkpoint.arch

    def add_norm(name: str, role: str, layer: int = 0) -> None:
        for part, tensor in zip(("weight", "bias"), checkpoint.norm(role, layer), strict=True):
            if tensor is not None:
                add_floats(writer, f"{name}.{part}", folds.norm(tensor, role, layer))

    add_linear(writer, "token_embd", checkpoint.linear("embed"), float_type)
    if arch.has("positions"):
        add_linear(writer, "position_embd", checkpoint.linear("positions"), "F32")
    for layer in track(range(arch.layers), "Writing layers"):
        for role, name in _NORMS.items():
            if arch.has(role):
                add_norm(f"blk.{layer}.{name}", role, layer)
        for role, name in LAYOUTS[arch.family].tensors.items():
            stored = folds.linear(checkpoint.linear(role, layer), role, layer)
            add_linear(writer, f"blk.{layer}.{name}", stored, float_type)
    add_norm("output_norm", "final_norm")
    if not checkpoint.tied:
        add_linear(writer, "output", checkpoint.linear("head"), float_type)
