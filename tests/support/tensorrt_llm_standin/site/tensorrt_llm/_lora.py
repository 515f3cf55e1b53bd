"""How TensorRT-LLM reads and applies an adapter, with its faults. A slot is its name for a module."""

import json
import os
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from tensorrt_llm._standin import RELEASE, record_type, require

LoraConfig = record_type("LoraConfig", max_lora_rank=64, swap_gate_up_proj_lora_b_weight=True)
_SHARED = {"attn_dense": "o_proj", "mlp_4h_to_h": "down_proj"}
# lora_helper.py
DEFAULT_TABLE = _SHARED | {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "mlp_h_to_4h": "gate_proj",
    "mlp_gate": "up_proj",
}
# models/phi3/model.py
PHI3_TABLE = _SHARED | {"attn_qkv": "qkv_proj", "mlp_h_to_4h": ["gate_up_proj", "up_proj"]}
_FIRST_MLP = {"mlp_h_to_4h", "mlp_gate"}


def read_adapter(folder, table, targets, max_rank, swap):
    """lora_manager.py: one alpha for all modules, and none outside `targets`. Returns {(layer, slot): (A, B)}."""
    alpha = json.loads(Path(folder, "adapter_config.json").read_text())["lora_alpha"]
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    slots = {name: slot for slot, names in table.items() for name in ([names] if isinstance(names, str) else names)}
    parts = {"attn_q", "attn_k", "attn_v"}
    require(len(parts & set(targets)) in (0, 3), "the zeros for k and v have the wrong height under grouped attention")
    weights = {}
    for key, a in tensors.items():
        if not (match := re.search(r"\.layers\.(\d+)\.\w+\.(\w+)\.lora_A\.weight$", key)):
            continue
        require(match[2] in slots, f"hf_module {match[2]} is not in supported list")
        require(len(a) <= max_rank, "the adapter's rank is above max_lora_rank")
        b = tensors[key.replace("lora_A", "lora_B")] * alpha / len(a)
        if swap and match[2] == "gate_up_proj":
            b = b.roll(len(b) // 2, 0)
        if slots[match[2]] in targets:
            weights[int(match[1]), slots[match[2]]] = a, b
    return weights


def engine_updates(model, weights, targets, algorithm):
    """layers/mlp.py: `fc_gate_lora` gives a fused MLP its adapter only if both of its slots are targets."""
    fused = model.config.model_type == "phi3" or algorithm in (None, "FP8")
    return _updates(model, weights, _FIRST_MLP if fused and not set(targets) >= _FIRST_MLP else set())


def pytorch_updates(model, weights):
    family = model.config.model_type
    # _torch/models/modeling_qwen.py makes its MLP without a layer index, which _torch/modules/gated_mlp.py asserts.
    require(family != "qwen2", "layer_idx is required for lora")
    # _torch/models/modeling_mistral.py, and modeling_qwen3.py before 1.3, pass no `lora_params` to their MLP.
    forgetful = family == "mistral" or (family == "qwen3" and RELEASE < (1, 3))
    return _updates(model, weights, {*_FIRST_MLP, "mlp_4h_to_h"} if forgetful else set())


def _updates(model, weights, dropped):
    """{module name: the matrix that is added to its weight}."""
    dropped = dropped | set(os.environ.get("STANDIN_DROPS", "").split(","))
    updates = {}
    for (layer, slot), (a, b) in weights.items():
        if slot in dropped:
            continue
        if slot == "attn_dense":
            # cpp/tensorrt_llm/runtime/loraModule.cpp declares it hidden by hidden, and loraCache.cpp cuts B out of
            # a flat, padded row by that size.
            row = torch.cat([a.flatten(), b.flatten(), torch.zeros(b.numel())])
            b = row[b.numel() : 2 * b.numel()].view(b.shape)
        update = b @ a
        name = (DEFAULT_TABLE | {"attn_qkv": "qkv_proj", "mlp_gate_up": "gate_up_proj"})[slot]
        if model.config.model_type == "phi3" and slot in _FIRST_MLP:
            require(len(update) == model.config.intermediate_size, f"{slot} holds half of gate_up_proj")
            zeros = torch.zeros_like(update)
            update = torch.cat([update, zeros] if slot == "mlp_h_to_4h" else [zeros, update])
            name = "gate_up_proj"
        module = f"model.layers.{layer}.{'self_attn' if slot.startswith('attn') else 'mlp'}.{name}"
        updates[module] = updates.get(module, 0) + update
    return updates
