"""PEFT adapters, rewritten into the one form that TensorRT-LLM's loader reads correctly.

That loader ignores `alpha_pattern`, skips modules that the engine was not built for, and fills a missing k or v
projection with zeros of the wrong height under grouped attention.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from pipeline.config import Record
from pipeline.engines.tensorrt_llm.settings import Backend
from pipeline.errors import UnsupportedError
from pipeline.files import write_json
from pipeline.models.architecture import FUSED, Architecture
from pipeline.models.lora import Adapter, Delta

_MODULES = {
    "qkv": "attn_qkv",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "o": "attn_dense",
    "gate_up": "mlp_gate_up",
    "gate": "mlp_h_to_4h",
    "up": "mlp_gate",
    "down": "mlp_4h_to_h",
}


class Slots(Record):
    """The room for adapters that an engine was built with."""

    roles: tuple[str, ...]
    rank: int

    def modules(self, backend: Backend) -> list[str]:
        """A TensorRT engine holds Phi-3's gate and up projections as its one first MLP layer."""
        names = _MODULES | ({"gate_up": "mlp_h_to_4h"} if backend == "tensorrt" else {})
        return [names[role] for role in self.roles]

    def lora_config(self, model: Architecture, count: int) -> dict[str, Any]:
        """For the pytorch backend."""
        return {
            "lora_target_modules": self.modules("pytorch"),
            "trtllm_modules_to_hf_modules": {
                _MODULES[role]: model.module(role).rpartition(".")[2] for role in self.roles
            },
            "max_lora_rank": self.rank,
            "max_loras": count,
            "max_cpu_loras": count,
            # The swap suits TensorRT engines, which put the up projection first. This backend keeps the gate first.
            "swap_gate_up_proj_lora_b_weight": False,
        }


def slots_for(adapters: Sequence[Adapter], model: Architecture) -> Slots:
    changed = {name for adapter in adapters for name in adapter.deltas}
    layers = range(model.layers)
    roles = {role for role in model.linear_roles if any(model.module(role, layer) in changed for layer in layers)}
    if roles & set(FUSED["qkv"]):
        roles |= set(FUSED["qkv"])
    rank = max(len(delta.a) for adapter in adapters for delta in adapter.deltas.values())
    return Slots(roles=tuple(role for role in model.linear_roles if role in roles), rank=rank)


def check_fit(adapter: Adapter, source: Path, model: Architecture, slots: Slots) -> None:
    needed = slots_for([adapter], model)
    if extra := [model.module(role).rpartition(".")[2] for role in needed.roles if role not in slots.roles]:
        raise UnsupportedError(
            f"Adapter {source} changes {', '.join(extra)}, for which this engine has no LoRA.",
            "Rebuild with it in lora.sources.",
        )
    if needed.rank > slots.rank:
        raise UnsupportedError(
            f"Adapter {source} has rank {needed.rank}; this engine takes {slots.rank}.",
            f"Rebuild with engine.max_lora_rank={needed.rank}.",
        )


def write_adapters(adapters: Sequence[Adapter], model: Architecture, slots: Slots, folder: Path) -> list[Path]:
    """As `folder/<uid>`. Each fills every slot at one rank, with zeros where it is silent, and has a scale of 1."""
    for uid, adapter in enumerate(adapters):
        rank, tensors = slots_for([adapter], model).rank, {}
        for role in slots.roles:
            rows, columns = model.shape(role)
            silent = Delta(np.zeros((0, columns), np.float32), np.zeros((rows, 0), np.float32))
            for name in (model.module(role, layer) for layer in range(model.layers)):
                delta = adapter.deltas.get(name, silent)
                spare = (0, rank - len(delta.a))
                tensors[f"base_model.model.{name}.lora_A.weight"] = np.pad(delta.a, (spare, (0, 0)))
                tensors[f"base_model.model.{name}.lora_B.weight"] = np.pad(delta.b, ((0, 0), spare))
        targets = [model.module(role).rpartition(".")[2] for role in slots.roles]
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        write_json(folder / str(uid) / "adapter_config.json", config)
        packed = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(packed, folder / str(uid) / "adapter_model.safetensors")
    return [folder / str(uid) for uid in range(len(adapters))]
