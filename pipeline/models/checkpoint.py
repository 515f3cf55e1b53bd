"""Reads ModelOpt's unified checkpoint, one tensor at a time."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from pipeline.errors import ArtifactError
from pipeline.models.checkpoint_info import HEAD_FILE, CheckpointInfo
from pipeline.models.decoder import Norm, Stack
from pipeline.models.weights import Kind, Linear, stack, unpack_fp4, unpack_int4

_INPUT_KINDS: dict[str, Kind] = {"fp8": "fp8", "w4a8_awq": "fp8", "int8_sq": "int8", "nvfp4": "nvfp4"}


class Checkpoint:
    """Any model can be read by module name (`tensor`, `module`); a `Decoder` also by its parts (`linear`, `norm`).

    A quantized output head is in its own file, and takes the place of the original. If the model ties its head to
    its embedding, the quantized head is the embedding too.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = CheckpointInfo.read(folder)
        self.model = self.info.model
        self._paths: dict[str, Path] = {}
        for path in [*sorted(folder.glob("model*.safetensors")), *folder.glob(HEAD_FILE)]:
            with safe_open(path, "pt") as file:
                self._paths.update(dict.fromkeys(file.keys(), path))

    def has(self, name: str) -> bool:
        return name in self._paths

    def tensor(self, name: str) -> Tensor:
        """The file is mapped for this tensor alone, so its pages leave memory with the tensor."""
        if name not in self._paths:
            raise ArtifactError(f"{self.folder} has no tensor {name}.", "Run `dvc repro -f quantize`.")
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name).float() if self.has(name) else None

    def module(self, name: str) -> Linear:
        values, scales = self.tensor(f"{name}.weight"), self.optional(f"{name}.weight_scale")
        bias = self.optional(f"{name}.bias")
        if scales is None:
            return Linear(kind="float", values=values.T if name in self.info.transposed else values, bias=bias)
        kind: Kind
        if values.dtype != torch.uint8:
            kind = "int8" if values.dtype == torch.int8 else "fp8"
        elif len(values) == len(scales):
            kind, values, scales = "nvfp4", unpack_fp4(values), scales * self.tensor(f"{name}.weight_scale_2").float()
        else:
            kind, values = "int4", unpack_int4(values)
        input_scale = self.optional(f"{name}.input_scale")
        return Linear(
            kind=kind,
            values=values,
            scales=scales.reshape(1, 1).repeat(len(values), 1) if scales.numel() == 1 else scales.view(len(values), -1),
            bias=bias,
            pre_scale=self.optional(f"{name}.pre_quant_scale"),
            input_scale=None if input_scale is None else input_scale.reshape(()),
            input_kind="float" if input_scale is None else _INPUT_KINDS[self.info.recipe.format],
        )

    def ends(self, embed: str, head: str) -> tuple[str, str]:
        """The modules that really hold the embedding and the head, given their names in the model."""
        if not self.has(f"{head}.weight") and self.has("embed_out.weight"):
            head = "embed_out"  # transformers saves GPT-NeoX's head under its old name
        if not self.model.tied:
            return embed, head
        shared = head if self.has(f"{head}.weight") else embed
        return shared, shared

    def embedding(self) -> Linear:
        """[vocab, hidden]"""
        decoder = self.model.described()
        return self.module(self.ends(decoder.embedding, decoder.head)[0])

    def head(self) -> Linear:
        decoder = self.model.described()
        return self.module(self.ends(decoder.embedding, decoder.head)[1])

    def linear(self, projections: Stack) -> Linear:
        """Cut from its module, or stacked from several, as needed."""
        return stack([self.module(part.module).rows(part.span) for part in projections.parts])

    def norm(self, norm: Norm) -> tuple[Tensor, Tensor | None]:
        """float32 weight and bias."""
        return self.tensor(f"{norm.module}.weight").float(), self.optional(f"{norm.module}.bias")

    def kv_scales(self, attention: str) -> tuple[Tensor, Tensor] | None:
        """The scalar scales of the FP8 cache of an attention module: keys (after RoPE) and values."""
        for key, value in (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")):
            if self.has(f"{attention}.{key}") and self.has(f"{attention}.{value}"):
                keys, values = (self.tensor(f"{attention}.{name}").float().reshape(()) for name in (key, value))
                return keys, values
        return None
