"""Copies a checkpoint for the pytorch backend, whose loaders expect each family as its makers publish it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pipeline.checkpoints.info import FOLDS_FILE, CheckpointInfo
from pipeline.checkpoints.reader import Checkpoint
from pipeline.files import copy_files, folder_files, read_json, write_json
from pipeline.models.decoder import Decoder
from pipeline.models.feed_forward import Experts

Tensors = Iterator[tuple[str, torch.Tensor]]
_MIXTRAL_NAMES = {".mlp.": ".block_sparse_moe.", ".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def lay_out(checkpoint: Path, output: Path, decoder: Decoder) -> None:
    rewrites = decoder.family in ("mixtral", "gpt_oss")
    # The loader takes every safetensors file in the folder for weights.
    left_out = (FOLDS_FILE, *CheckpointInfo.read(checkpoint).licences)
    names = [name for name in folder_files(checkpoint) if name not in left_out]
    copy_files(checkpoint, [name for name in names if not (rewrites and name.startswith("model"))], output)
    if rewrites:
        _write_by_layer(Checkpoint(checkpoint), output)
    config = read_json(output / "config.json")
    write_json(output / "config.json", _makers_fields(decoder, config) | config)


def _makers_fields(decoder: Decoder, config: dict[str, Any]) -> dict[str, Any]:
    """Those that its classes read from the makers' config.json, and that transformers 5 does not save."""
    if decoder.family == "phi3":
        return {"attention_bias": False}
    if decoder.family == "qwen3_moe":
        return {"num_experts": next(block.experts.count for block in decoder.blocks if block.experts)}
    if decoder.family == "gemma3_text":
        full = dict(config["rope_parameters"]["full_attention"])
        return {
            "rope_theta": full.pop("rope_theta"),
            "rope_scaling": None if full["rope_type"] == "default" else full,
            "rope_local_base_freq": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        }
    return {}


def _write_by_layer(checkpoint: Checkpoint, output: Path) -> None:
    """A file for each layer, so that no more is in memory, and one for the rest."""
    decoder = checkpoint.model.described()
    names_of: dict[int | None, list[str]] = {}
    for name in checkpoint.names:
        match = _LAYER.match(name)
        names_of.setdefault(int(match[1]) if match else None, []).append(name)
    files: dict[str, str] = {}
    for layer, names in names_of.items():
        experts = None if layer is None else decoder.blocks[layer].experts
        tensors = {name: checkpoint.tensor(name) for name in names}
        if experts and decoder.family == "mixtral":
            tensors = {_mixtral_name(name): tensor for name, tensor in tensors.items()}
        elif experts:
            tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(experts.module)}
            tensors.update(_fused(checkpoint, experts))
        file = f"model-{'ends' if layer is None else layer}.safetensors"
        save_file(tensors, output / file, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    write_json(output / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def _mixtral_name(name: str) -> str:
    for ours, theirs in _MIXTRAL_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def _fused(checkpoint: Checkpoint, experts: Experts) -> Tensors:
    """gpt-oss has [experts, in, out], with the outputs of gate and up in turn."""
    routed = checkpoint.routed(experts)
    for name, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        weight = torch.stack([routed[role].values for role in roles], 1).view(
            experts.count, -1, routed[roles[0]].values.shape[1]
        )
        biases = [bias for role in roles if (bias := routed[role].bias) is not None]
        yield f"{experts.module}.{name}", weight.mT.contiguous()
        yield f"{experts.module}.{name}_bias", torch.stack(biases, 1).view(experts.count, -1).to(weight.dtype)
