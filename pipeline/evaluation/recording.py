"""A model's predictions, kept as final hidden states and the output head.

Logits would grow as tokens times vocabulary. They are recomputed from these, a chunk at a time.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pipeline.console import track
from pipeline.errors import UnsupportedError
from pipeline.runtime.runner import require_finite

HEAD_FILE = "head.safetensors"
_BATCH_TOKENS = 1024


class Head:
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        """`weight` [vocab, hidden], the scalars `gain` and `cap` (0 for none), and perhaps `bias`."""
        self.tensors = tensors

    @classmethod
    def of(cls, model: Any) -> "Head":
        layer = model.get_output_embeddings()
        config = model.config
        gain = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None) or 0
        tensors = {"weight": layer.weight.detach(), "gain": torch.tensor(float(gain)), "cap": torch.tensor(float(cap))}
        return cls(tensors | ({} if layer.bias is None else {"bias": layer.bias.detach()}))

    @classmethod
    def read(cls, folder: Path, device: str) -> "Head":
        return cls({name: tensor.float() for name, tensor in load_file(folder / HEAD_FILE, device=device).items()})

    def write(self, folder: Path) -> None:
        weight = self.tensors["weight"].cpu()
        narrow = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        exact = next((candidate for candidate in narrow if candidate.to(weight.dtype).equal(weight)), weight)
        save_file({name: tensor.cpu() for name, tensor in self.tensors.items()} | {"weight": exact}, folder / HEAD_FILE)

    def logits(self, hidden: np.ndarray) -> torch.Tensor:
        """float32 [tokens, vocab], on the head's device."""
        weight, gain, cap = (self.tensors[name] for name in ("weight", "gain", "cap"))
        logits = torch.nn.functional.linear(torch.tensor(hidden).to(weight), weight, self.tensors.get("bias")).float()
        logits = logits if gain == 1 else logits * gain.item()
        return torch.tanh(logits / cap.item()) * cap.item() if cap else logits


@torch.no_grad()
def final_states(model: Any, rows: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    """float32 [rows, tokens, hidden] for rows of one length: the input of the output head."""
    ids = torch.tensor(np.array(rows), dtype=torch.int64, device=model.device)
    return require_finite(model.get_decoder()(input_ids=ids, use_cache=False)[0].float().cpu().numpy())


@torch.no_grad()
def record(model: Any, windows: np.ndarray, path: Path, label: str) -> None:
    """Write the final states of `windows` [rows, tokens] to the .npy file `path`, a batch at a time."""
    head = Head.of(model)
    probe = windows[:1, :4]
    own = (
        model(input_ids=torch.tensor(probe, dtype=torch.int64, device=model.device), use_cache=False).logits[0].float()
    )
    if not torch.allclose(head.logits(final_states(model, probe)[0]), own, atol=0.02 * own.abs().max().item()):
        raise UnsupportedError(
            "This model's logits are not a linear function of its final states, so fidelity cannot be measured.",
            "Set reference.enabled=false.",
        )
    shape = (*windows.shape, head.tensors["weight"].shape[1])
    step = max(1, _BATCH_TOKENS // windows.shape[1])
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for start in track(range(0, len(windows), step), label):
            file.write(final_states(model, windows[start : start + step]).tobytes())
