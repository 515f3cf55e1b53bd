"""PEFT adapters, rewritten into the one form that TensorRT-LLM's loader reads correctly, or refused.

That loader ignores `alpha_pattern`, skips modules that the engine was not built for, and fills a missing k or v
projection with zeros of the wrong height under grouped attention.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from pipeline.engines.tensorrt_llm.install import Install
from pipeline.engines.tensorrt_llm.options import Backend
from pipeline.errors import UnsupportedError
from pipeline.files import write_json
from pipeline.models.decoder import Decoder
from pipeline.models.features import Feature
from pipeline.models.lora import Adapter, Delta
from pipeline.records import Record

# For each role: TensorRT-LLM's name for it, and the module of a layer that the rewritten adapter names.
_MODULES = {
    "qkv": ("attn_qkv", "self_attn.qkv_proj"),
    "q": ("attn_q", "self_attn.q_proj"),
    "k": ("attn_k", "self_attn.k_proj"),
    "v": ("attn_v", "self_attn.v_proj"),
    "o": ("attn_dense", "self_attn.o_proj"),
    "gate_up": ("mlp_gate_up", "mlp.gate_up_proj"),
    "gate": ("mlp_h_to_4h", "mlp.gate_proj"),
    "up": ("mlp_gate", "mlp.up_proj"),
    "down": ("mlp_4h_to_h", "mlp.down_proj"),
}
_QKV = {"q", "k", "v"}
_GATE_AND_UP = {"gate", "up"}
FIRST_MLP = {"gate_up", *_GATE_AND_UP}
_QWEN3_MENDED = "1.3.0rc22"


class Slots(Record):
    """The room for adapters that an engine was built with."""

    roles: tuple[str, ...]
    rank: int

    @property
    def table(self) -> dict[str, str]:
        """What TensorRT-LLM calls `trtllm_modules_to_hf_modules`. Its keys are the target modules."""
        return {_MODULES[role][0]: _short_name(role) for role in self.roles}

    def lora_config(self, count: int) -> dict[str, Any]:
        """For the pytorch backend."""
        return {
            "lora_target_modules": list(self.table),
            "trtllm_modules_to_hf_modules": self.table,
            "max_lora_rank": self.rank,
            "max_loras": count,
            "max_cpu_loras": count,
            # The swap suits TensorRT engines, which put the up projection first. This backend keeps the gate first.
            "swap_gate_up_proj_lora_b_weight": False,
        }

    def unpaired(self, model: Decoder, format: str) -> bool:
        """Whether a TensorRT engine with these slots leaves the first layer of its MLP unadapted.

        A fused MLP takes an adapter only if gate and up are both slots (`fc_gate_lora` in its layers/mlp.py).
        """
        fused = model.family == "phi3" or format in ("none", "fp8")
        return fused and FIRST_MLP & set(self.roles) not in (set(), _GATE_AND_UP)


def _short_name(role: str) -> str:
    return _MODULES[role][1].partition(".")[2]


def _stored_roles(model: Decoder) -> dict[str, str]:
    """The role of each linear module. A fused module has the role of its whole stack, such as `qkv`."""
    return {
        stack.modules[0]: role
        for block in model.blocks
        for role, stack in block.linears.items()
        if len(stack.parts) == 1 and stack.parts[0] in block.modules
    }


def targeted_roles(config: dict[str, Any], model: Decoder) -> set[str]:
    """The roles that an adapter_config.json names, by PEFT's rules. Only its tensors show this for certain."""

    def named(module: str, key: str) -> bool:
        given = config.get(key) or ()
        if isinstance(given, str):
            return given == "all-linear" or bool(re.fullmatch(given, module))
        return any(f".{module}".endswith(f".{ending}") for ending in given)

    modules = _stored_roles(model)
    chosen = (name for name in modules if named(name, "target_modules") and not named(name, "exclude_modules"))
    return {modules[name] for name in chosen}


def known_fault(roles: Collection[str], model: Decoder, backend: Backend, install: Install) -> str | None:
    """How TensorRT-LLM is known to go wrong with a run-time adapter on these roles, if it is."""
    if "o" in roles and Feature.FREE_HEAD_DIM in model.features:
        # Its runtime/loraModule.cpp declares that projection square.
        return "TensorRT-LLM misreads an adapter on o_proj where heads times head_dim is not hidden_size."
    if backend == "tensorrt":
        return None
    if model.family == "qwen2":
        return "The pytorch backend fails on any adapter for qwen2 models."
    if model.family == "qwen3" and not install.at_least(_QWEN3_MENDED):
        return f"The pytorch backend drops adapters for qwen3 models before version {_QWEN3_MENDED}."
    if model.family == "mistral" and {*FIRST_MLP, "down"} & set(roles):
        return "The pytorch backend drops the MLP part of an adapter for mistral models."
    return None


def check_roles(roles: Collection[str], model: Decoder, backend: Backend, install: Install) -> None:
    if fault := known_fault(roles, model, backend, install):
        raise UnsupportedError(fault, "Set lora.mode=merged.")


def _changed_roles(adapter: Adapter, model: Decoder, backend: Backend) -> set[str]:
    roles = {role for name, role in _stored_roles(model).items() if name in adapter.deltas}
    if backend == "tensorrt" and "gate_up" in roles:
        return roles - {"gate_up"} | _GATE_AND_UP
    return roles


def _rank(adapter: Adapter) -> int:
    return max(len(delta.a) for delta in adapter.deltas.values())


def slots_for(adapters: Sequence[Adapter], model: Decoder, backend: Backend) -> Slots:
    roles = {role for adapter in adapters for role in _changed_roles(adapter, model, backend)}
    for siblings in (_QKV, _GATE_AND_UP):
        if roles & siblings:
            roles |= siblings
    return Slots(roles=tuple(role for role in _MODULES if role in roles), rank=max(map(_rank, adapters)))


def check_fit(adapter: Adapter, source: Path, model: Decoder, slots: Slots) -> None:
    room = {name for role in slots.roles for block in model.blocks for name in block.linears[role].modules}
    if extra := sorted({name.rpartition(".")[2] for name in adapter.deltas.keys() - room}):
        raise UnsupportedError(
            f"Adapter {source} changes {', '.join(extra)}, for which this engine has no LoRA.",
            "Rebuild with it in lora.sources.",
        )
    if _rank(adapter) > slots.rank:
        raise UnsupportedError(
            f"Adapter {source} has rank {_rank(adapter)}; this engine takes {slots.rank}.",
            f"Rebuild with engine.max_lora_rank={_rank(adapter)}.",
        )


def write_adapters(adapters: Sequence[Adapter], model: Decoder, slots: Slots, folder: Path) -> list[Path]:
    """As `folder/<uid>`. Each fills every slot at one rank, with zeros where it is silent, and has a scale of 1."""
    for uid, adapter in enumerate(adapters):
        rank = _rank(adapter)
        tensors = {}
        for role in slots.roles:
            for layer, block in enumerate(model.blocks):
                rows, columns = block.linears[role].shape
                silent = Delta(np.zeros((0, columns), np.float32), np.zeros((rows, 0), np.float32))
                delta = adapter.delta(block.linears[role]) or silent
                spare = (0, rank - len(delta.a))
                name = f"base_model.model.model.layers.{layer}.{_MODULES[role][1]}"
                tensors[f"{name}.lora_A.weight"] = np.pad(delta.a, (spare, (0, 0)))
                tensors[f"{name}.lora_B.weight"] = np.pad(delta.b, ((0, 0), spare))
        config = {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": rank,
            "target_modules": list(slots.table.values()),
            "modules_to_save": None,
        }
        write_json(folder / str(uid) / "adapter_config.json", config)
        packed = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(packed, folder / str(uid) / "adapter_model.safetensors")
    return [folder / str(uid) for uid in range(len(adapters))]
