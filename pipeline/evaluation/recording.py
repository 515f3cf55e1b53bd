"""A model's predictions, kept as final hidden states and the output head.

Logits would grow as tokens times vocabulary. They are recomputed from these, a chunk at a time.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from pipeline.batch_sizes import RECORDING_TOKENS
from pipeline.console import track
from pipeline.errors import UnsupportedError
from pipeline.models.layered import Layered
from pipeline.models.passage import Passage, Rows
from pipeline.models.products import FastProducts, linear
from pipeline.runtime.runner import Prompt, require_finite

HEAD_FILE = "head.safetensors"
_WEIGHTS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}


class Head:
    """It stays in its file, since it is used while an engine has the memory.

    The file has `weight` [vocab, hidden], the scalars `gain` and `cap` (0 for none), and perhaps `bias`.
    """

    def __init__(self, folder: Path, device: str) -> None:
        self.device = device
        self._path = folder / HEAD_FILE
        with safe_open(self._path, "pt") as file:
            self._vocab, self.hidden = file.get_slice("weight").get_shape()
            self._gain, self._cap = (file.get_tensor(name).item() for name in ("gain", "cap"))
            self._bias = file.get_tensor("bias").float().to(device) if "bias" in file.keys() else None  # noqa: SIM118

    @classmethod
    def write(cls, model: Layered, folder: Path) -> Self:
        layer = model.model.get_output_embeddings()
        config = model.model.config
        gain = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None) or 0
        tensors = {
            "weight": _narrowest(layer.weight),
            "gain": torch.tensor(float(gain)),
            "cap": torch.tensor(float(cap)),
        }
        save_file(tensors | ({} if layer.bias is None else {"bias": layer.bias.cpu()}), folder / HEAD_FILE)
        return cls(folder, model.device)

    @torch.no_grad()
    def logits(self, hidden: np.ndarray) -> torch.Tensor:
        """float32 [tokens, vocab], on the head's device."""
        x = torch.tensor(hidden, dtype=torch.float32, device=self.device)
        logits = x.new_empty(len(x), self._vocab)
        step = _WEIGHTS_AT_ONCE[self.device] // self.hidden
        for rows in (slice(start, start + step) for start in range(0, self._vocab, step)):
            with safe_open(self._path, "pt") as file:
                logits[:, rows] = linear(x, file.get_tensor("weight")[rows].to(self.device).float())
        if self._bias is not None:
            logits += self._bias
        if self._gain != 1:
            logits *= self._gain
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits


def _narrowest(weight: torch.Tensor) -> torch.Tensor:
    for dtype in (torch.bfloat16, torch.float16):
        if all(rows.to(dtype).to(weight.dtype).equal(rows) for rows in weight.split(1024)):
            return weight.to(dtype).cpu()
    return weight.cpu()


def final_states(
    model: Layered, batches: Sequence[Rows], scratch: Path, label: str, head: Head | None = None
) -> Iterator[np.ndarray]:
    """For each batch, float32 [rows, tokens, hidden]: the input of the output head.

    A `head` is first held to the model's own logits.
    """
    probe = [Rows(batches[0].ids[:1, :4])] if head else []
    decoder = model.model.get_decoder()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        passage = Passage(model, [*batches, *probe], Path(folder))

        def states(number: int) -> np.ndarray:
            return require_finite(passage.finish(number, decoder)[0].float().cpu().numpy())

        for index in track(range(model.layers), label, "layers"):
            part = model.visit(index)
            with FastProducts():
                passage.advance(part)
            del part  # before the next is loaded
            passage.forget(index)
        if head:
            _require_alike(head.logits(states(len(batches))[0]), passage.finish(len(batches), model.model))
        yield from map(states, range(len(batches)))


def padded(texts: Sequence[Prompt]) -> list[Rows]:
    """Texts of any lengths as batches, in their order. Padding follows a text, so none of its own tokens sees that."""
    batches = []
    for adapter, alike in groupby(texts, lambda text: text.adapter):
        rows = [text.ids for text in alike]
        step = max(1, RECORDING_TOKENS // max(map(len, rows)))
        for start in range(0, len(rows), step):
            columns = list(zip_longest(*rows[start : start + step], fillvalue=0))
            batches.append(Rows(np.array(columns).T, adapter))
    return batches


def unpadded(texts: Sequence[Prompt], states: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each text's [tokens, hidden], from the states of `padded(texts)`."""
    for text, row in zip(texts, chain.from_iterable(states), strict=True):
        yield row[: len(text.ids)]


def _require_alike(logits: torch.Tensor, output: Any) -> None:
    own = output.logits[0].float()
    if not torch.allclose(logits, own, atol=0.02 * own.abs().max().item()):
        raise UnsupportedError(
            "This model's logits are not a linear function of its final states, so fidelity cannot be measured.",
            "Set reference.enabled=false.",
        )


def write_states(states: Iterable[np.ndarray], shape: tuple[int, ...], path: Path) -> None:
    """One .npy file, a batch at a time."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for batch in states:
            file.write(batch.tobytes())
