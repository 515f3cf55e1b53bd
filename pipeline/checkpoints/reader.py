"""Reads ModelOpt's unified checkpoint, one tensor at a time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pipeline.checkpoints.info import HEAD_FILE, CheckpointInfo
from pipeline.checkpoints.linear import Linear, stack, unpack_fp4, unpack_int4
from pipeline.errors import ArtifactError
from pipeline.formats import FLOAT, Scheme
from pipeline.models.feed_forward import Experts
from pipeline.models.pieces import Norm, Stack

# The type of each kind of weights in the files, if it is not int8. A uint8 holds two values.
_FILE_TYPES = {"fp8": torch.float8_e4m3fn, "int4": torch.uint8, "nvfp4": torch.uint8}
_REQUANTIZE = "Run `dvc repro -f quantize`."
# Opening a file parses its whole header, but the pages that were read leave memory only once it is closed.
_MOST_MAPPED = 256 << 20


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
        self._files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        for path in [*sorted(folder.glob("model*.safetensors")), *folder.glob(HEAD_FILE)]:
            with safe_open(path, "pt") as file:
                self._paths.update(dict.fromkeys(file.keys(), path))

    @property
    def names(self) -> list[str]:
        return list(self._paths)

    def has(self, name: str) -> bool:
        return name in self._paths

    def tensor(self, name: str) -> Tensor:
        if name not in self._paths:
            raise ArtifactError(f"{self.folder} has no tensor {name}.", _REQUANTIZE)
        path = self._paths[name]
        if self._mapped_bytes > _MOST_MAPPED:
            self._files.clear()
            self._mapped_bytes = 0
        if path not in self._files:
            self._files[path] = safe_open(path, "pt")
        tensor = self._files[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name).float() if self.has(name) else None

    def scheme(self, name: str) -> Scheme:
        return self.info.schemes.get(name, FLOAT)

    def module(self, name: str) -> Linear:
        """As its scheme in `checkpoint.json` says. Tensors that contradict the scheme are an error."""
        scheme = self.scheme(name)
        values = self.tensor(f"{name}.weight")
        bias = self.optional(f"{name}.bias")
        if scheme.weights == "float":
            if values.itemsize == 1 or self.has(f"{name}.weight_scale"):
                raise self._contradiction(name, "it is quantized")
            return Linear(kind="float", values=values.T if name in self.info.transposed else values, bias=bias)
        if values.dtype != _FILE_TYPES.get(scheme.weights, torch.int8):
            raise self._contradiction(name, f"its weight is {values.dtype}")
        scales = self.tensor(f"{name}.weight_scale").float()
        if scheme.weights == "int4":
            values = unpack_int4(values)
        elif scheme.weights == "nvfp4":
            values = unpack_fp4(values)
            scales = scales * self.tensor(f"{name}.weight_scale_2").float()
        rows, columns = values.shape
        groups = columns // (scheme.group or columns)
        if scheme.weights == "fp8" and scales.numel() == 1:
            scales = scales.reshape(1).repeat(rows)
        if scales.numel() != rows * groups:
            raise self._contradiction(name, f"it has {scales.numel()} scales for {rows} rows of {columns}")
        return Linear(
            kind=scheme.weights,
            values=values,
            scales=scales.view(rows, groups),
            bias=bias,
            pre_scale=self.optional(f"{name}.pre_quant_scale"),
            input_scale=None if scheme.inputs == "float" else self.tensor(f"{name}.input_scale").float().reshape(()),
            input_kind=scheme.inputs,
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

    def routed(self, experts: Experts) -> dict[str, Linear]:
        """`gate`, `up` and `down`, each with the rows of one expert below those of the other.

        Experts are smoothed each in its own way, so the smoothing of `down` is moved into the rows of `up`.
        """
        parts: dict[str, list[Linear]] = {"gate": [], "up": [], "down": []}
        for expert in experts.routed:
            gate, up, down = (self.linear(expert.linears[role]) for role in parts)
            parts["gate"].append(gate)
            parts["up"].append(up if down.pre_scale is None else up.scaled(down.pre_scale))
            parts["down"].append(replace(down, pre_scale=None))
        return {role: stack(linears) for role, linears in parts.items()}

    def norm(self, norm: Norm) -> tuple[Tensor, Tensor | None]:
        """The float32 factor and bias."""
        return self.tensor(f"{norm.module}.weight").float() + norm.offset, self.optional(f"{norm.module}.bias")

    def kv_scales(self, attention: str) -> tuple[Tensor, Tensor] | None:
        """The scalar scales of the FP8 cache of an attention module: keys (after RoPE) and values."""
        for key, value in (("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")):
            if self.has(f"{attention}.{key}") and self.has(f"{attention}.{value}"):
                keys, values = (self.tensor(f"{attention}.{name}").float().reshape(()) for name in (key, value))
                return keys, values
        return None

    def _contradiction(self, name: str, fact: str) -> ArtifactError:
        return ArtifactError(f"{self.folder} should hold {name} as {self.scheme(name)}, but {fact}.", _REQUANTIZE)
