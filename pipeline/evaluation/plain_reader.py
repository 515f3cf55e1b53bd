"""A second, slow reading of a checkpoint's files, to tell a fault in them from a fault in `Checkpoint`.

It shares no code with that reader on purpose.
"""

from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from pipeline.checkpoints.info import HEAD_FILE
from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.errors import ArtifactError

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


class _Expanded(Linear):
    """Its values are the weights already."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.values.to(dtype)


class PlainReader(Checkpoint):
    def ends(self, embed: str, head: str) -> tuple[str, str]:
        head = next((name for name in (head, "embed_out") if self._find(f"{name}.weight") is not None), embed)
        return head if self.info.model_config.get("tie_word_embeddings") else embed, head

    def tensor(self, name: str) -> Tensor:
        found = self._find(name)
        if found is None:
            raise ArtifactError(f"{self.folder} has no tensor {name}.")
        return found

    def module(self, name: str) -> Linear:
        values = self.tensor(f"{name}.weight")
        scales = self._find(f"{name}.weight_scale")
        rest: dict[str, Any] = {"bias": self._find(f"{name}.bias"), "pre_scale": self._find(f"{name}.pre_quant_scale")}
        if scales is None:
            return _Expanded(kind="float", values=values.T if name in self.info.transposed else values, **rest)
        scales = scales.float()
        if values.dtype == torch.uint8:
            low, high = values.long() % 16, values.long() // 16
            if len(values) == len(scales):  # NVFP4: two columns in a byte
                values = _FP4[torch.stack([low, high], 2).flatten(1)]
                scales = scales * self.tensor(f"{name}.weight_scale_2")
            else:  # INT4: two rows in a byte
                values = (torch.stack([low, high], 1).flatten(0, 1) + 8) % 16 - 8
        scales = scales.reshape(1 if scales.numel() == 1 else len(values), -1)
        weights = values.float() * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
        return _Expanded(kind="int8", values=weights, **rest)

    def _find(self, name: str) -> Tensor | None:
        for path in [*self.folder.glob(HEAD_FILE), *self.folder.glob("model*.safetensors")]:
            with safe_open(path, "pt") as file:
                if name in file.keys():  # noqa: SIM118
                    return file.get_tensor(name)
        return None
