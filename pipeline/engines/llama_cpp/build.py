"""Writes the GGUF file, and one more for each run-time adapter."""

import math
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch

from pipeline.checkpoints.reader import Checkpoint
from pipeline.console import track, working
from pipeline.engines.jobs import BuildJob
from pipeline.engines.llama_cpp.adapters import convert_adapters, keep_gains
from pipeline.engines.llama_cpp.engine import Options
from pipeline.engines.llama_cpp.folding import RowGains
from pipeline.engines.llama_cpp.layout import LAYOUTS, Layout, block_norms, context_length
from pipeline.engines.llama_cpp.library import ADAPTER_FILE, MODEL_FILE, Model, quantize, tensor_types, thread_count
from pipeline.engines.llama_cpp.tensors import add_floats, add_linear, writing
from pipeline.engines.llama_cpp.vocabulary import Vocabulary
from pipeline.models.decoder import Decoder, Norm, Rope

_FILE_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}


def build(job: BuildJob[Options]) -> dict[str, Any]:
    options = job.options
    path = job.output / MODEL_FILE
    checkpoint = Checkpoint(job.checkpoint)
    decoder = checkpoint.model.described()
    gains = RowGains.of(checkpoint)
    vocabulary = Vocabulary(job.tokenizer, decoder.vocab, job.info.end_ids)
    if options.gguf_type is None:
        _write_model(path, checkpoint, gains, vocabulary, options.float_type)
    else:
        with tempfile.TemporaryDirectory(dir=job.output) as scratch:
            _write_model(Path(scratch, MODEL_FILE), checkpoint, gains, vocabulary, options.float_type)
            with working(f"Quantizing to {options.gguf_type} with llama.cpp"):
                threads = thread_count(options.threads)
                # The kernel of llama.cpp's usual head rounds 256 inputs to one scale, which costs GPT-2 a KL of 0.33.
                quantize(Path(scratch, MODEL_FILE), path, options.gguf_type, threads, float_head=decoder.head_outliers)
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
    mostly = _FILE_TYPES.get(info.recipe.scheme.weights, float_type)
    with writing(path, layout.name) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_name(vocabulary.model_name(info.origin.source.rpartition("/")[2]))
        if info.origin.license:
            writer.add_license(info.origin.license)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if mostly == "F32" else f"MOSTLY_{mostly}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_sizes(writer, decoder)
        if decoder.ropes:
            _write_rope(writer, decoder.ropes[0], layout)
        vocabulary.write(writer)
        _write_weights(writer, checkpoint, gains, float_type)


def _write_sizes(writer: gguf.GGUFWriter, decoder: Decoder) -> None:
    block = decoder.blocks[0]  # no layout takes uneven blocks
    writer.add_vocab_size(decoder.vocab)
    writer.add_context_length(context_length(decoder))
    writer.add_block_count(decoder.layers)
    writer.add_embedding_length(decoder.hidden)
    writer.add_feed_forward_length(block.ffn.up.rows)
    writer.add_head_count(block.mixer.heads)
    writer.add_head_count_kv(block.mixer.kv_heads)
    writer.add_key_length(block.mixer.head_dim)
    writer.add_value_length(block.mixer.head_dim)
    if block.mixer_norm.kind == "layer":
        writer.add_layer_norm_eps(block.mixer_norm.eps)
    else:
        writer.add_layer_norm_rms_eps(block.mixer_norm.eps)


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
    writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
    writer.add_rope_scaling_factor(rope.factor)
    if rope.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_length)
        # This cancels the magnitude that llama.cpp derives from the factor.
        writer.add_rope_scaling_attn_factors(1 / (1 + 0.1 * math.log(max(rope.factor, 1))))


def _write_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, gains: RowGains, float_type: str) -> None:
    decoder = checkpoint.model.described()
    add_linear(writer, "token_embd", checkpoint.embedding(), float_type)
    if decoder.positions:
        add_linear(writer, "position_embd", checkpoint.module(decoder.positions), "F32")
    for layer in track(range(decoder.layers), "Writing layers"):
        block = decoder.blocks[layer]
        for name, norm in block_norms(block).items():
            for part, tensor in _norm_tensors(checkpoint, norm).items():
                add_floats(writer, f"blk.{layer}.{name}.{part}", gains.norm(tensor, norm, layer))
        for role, name in LAYOUTS[decoder.family].tensors.items():
            stored = gains.linear(checkpoint.linear(block.linears[role]), role, layer)
            add_linear(writer, f"blk.{layer}.{name}", stored, float_type)
    for part, tensor in _norm_tensors(checkpoint, decoder.final_norm).items():
        add_floats(writer, f"output_norm.{part}", tensor)
    if not decoder.tied:
        add_linear(writer, "output", checkpoint.head(), float_type)


def _norm_tensors(checkpoint: Checkpoint, norm: Norm) -> dict[str, torch.Tensor]:
    weight, bias = checkpoint.norm(norm)
    return {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
