"""A checkpoint read back from its files and run in plain PyTorch: what a perfect engine would compute."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from pipeline.checkpoints.info import FOLDS_FILE
from pipeline.checkpoints.linear import Linear, round_to
from pipeline.checkpoints.reader import Checkpoint
from pipeline.models.adapting import AdapterPart, attach_parts
from pipeline.models.decoder import Model
from pipeline.models.layered import Layered, Part
from pipeline.models.loading import built_in_config, empty_model, stored_tensors
from pipeline.models.separate_experts import separate_experts


class SimulatedLinear(nn.Linear):
    """An `nn.Linear`, so that PEFT can adapt it."""

    def __init__(self, stored: Linear, dtype: torch.dtype, device: str) -> None:
        rows, columns = stored.values.shape
        super().__init__(columns, rows, bias=False, device="meta")

        def placed(tensor: Tensor | None, as_type: torch.dtype = dtype) -> Tensor | None:
            return None if tensor is None else tensor.to(device, as_type)

        self.weight = nn.Parameter(stored.dequantize(dtype).to(device), requires_grad=False)
        if stored.bias is not None:
            self.bias = nn.Parameter(stored.bias.to(device, dtype), requires_grad=False)
        self.pre_scale = placed(stored.pre_scale)
        self.input_kind = stored.input_kind
        self.input_scale = placed(stored.input_scale, torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        seen = x if self.pre_scale is None else x * self.pre_scale
        if self.input_scale is not None:
            seen = _rounded(self.input_kind, seen, self.input_scale)
        return nn.functional.linear(seen, self.weight, self.bias)


class LayeredSimulation(Layered):
    """As `simulate`, a block at a time, with these adapters attached."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: str = "float32", device: str = "cpu", adapters: Sequence[Path] = ()
    ) -> None:
        self.checkpoint = checkpoint
        self._dtype = getattr(torch, dtype)
        empty = _empty(checkpoint, self._dtype)
        whole = [AdapterPart.read(folder, empty) for folder in adapters]
        super().__init__(empty, checkpoint.model.layers, device, len(adapters))
        self._adapters = [adapter.split(self.layer_in) for adapter in whole]
        self._complete(self.model, None)
        self.model.to(device)

    def _fill(self, part: Part) -> None:
        self._complete(part.view, part.index)

    def _complete(self, model: Any, layer: int | None) -> None:
        _fill(model, self.checkpoint, self.checkpoint.model.only(layer), self._dtype, self.device)
        _attach(model, self.checkpoint, [parts(layer) for parts in self._adapters])


def simulate(checkpoint: Checkpoint, dtype: str = "float32", device: str = "cpu", adapters: Sequence[Path] = ()) -> Any:
    """A transformers model whose linear layers, and FP8 cache if any, round as the checkpoint says."""
    model = _empty(checkpoint, getattr(torch, dtype))
    _fill(model, checkpoint, checkpoint.model, getattr(torch, dtype), device)
    return _attach(model.to(device), checkpoint, [AdapterPart.read(folder, model) for folder in adapters])


def _empty(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    model = empty_model(built_in_config(checkpoint.info.model_config), dtype)
    if checkpoint.info.recipe.kv_cache == "fp8":
        AttentionInterface.register("fp8_cache", _attend_through_fp8)
        AttentionMaskInterface.register("fp8_cache", sdpa_mask)
        model.config._attn_implementation = "fp8_cache"
    return model


def _fill(model: Any, checkpoint: Checkpoint, description: Model, compute: torch.dtype, device: str) -> None:
    """`model` may be a part of one. `description` has the blocks that it has."""
    separate_experts(model, description)
    exact = {norm.module for block in description.blocks for norm in block.norms.values() if norm.offset}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    stored_embedding, stored_head = checkpoint.ends(*checkpoint.info.ends)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | Conv1D):
            stored = checkpoint.module(stored_head if module is head else name)
            model.set_submodule(name, SimulatedLinear(stored, compute, device))
        elif module is not embedding:
            for key, own in stored_tensors(module).items():
                kind = own.dtype if not own.is_floating_point() else torch.float32 if name in exact else compute
                value = checkpoint.tensor(f"{name}.{key}").to(device, kind)
                setattr(module, key, nn.Parameter(value, requires_grad=False))
        if (scales := checkpoint.kv_scales(name)) and hasattr(module, "layer_idx"):
            module.kv_scales = [scale.to(device) for scale in scales]
    if head and checkpoint.model.tied:
        embedding.weight = model.get_output_embeddings().weight
    elif head:
        embedding.weight = nn.Parameter(checkpoint.module(stored_embedding).dequantize(compute), requires_grad=False)


def _attach(model: Any, checkpoint: Checkpoint, adapters: Sequence[AdapterPart]) -> Any:
    """By PEFT itself, so that a fault in our own reading of an adapter cannot reach the simulation as well."""
    adapted = attach_parts(model, adapters)
    if adapters and (path := checkpoint.folder / FOLDS_FILE).exists():
        # These layers get their input smoothed already, and the adapter was trained on it as it was.
        folds = load_file(path)
        for name, module in model.named_modules():
            for lora_a in getattr(module, "lora_A", {}).values() if name in folds else ():
                lora_a.weight.data = lora_a.weight.data / folds[name].to(lora_a.weight)
    return adapted


def _rounded(kind: Any, x: Tensor, scale: Tensor) -> Tensor:
    rounded = round_to(kind, x.detach(), scale)
    # Gradients pass straight through, for the estimate of each layer's share of the loss.
    return x + (rounded - x.detach()) if x.requires_grad else rounded


def _attend_through_fp8(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    key, value = _rounded("fp8", key, module.kv_scales[0]), _rounded("fp8", value, module.kv_scales[1])
    return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
