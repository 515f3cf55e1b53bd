"""Reads a GGUF file back, so that the gate can judge what llama.cpp's own quantizer and other programs will see."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import torch

from pipeline.checkpoints.allowances import FLOAT, Allowance
from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.requantized import Requantized
from pipeline.engines.llama_cpp.folding import RowGains
from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.engines.llama_cpp.library import MODEL_FILE, Model
from pipeline.engines.llama_cpp.tolerances import TENSOR_ERRORS
from pipeline.engines.llama_cpp.vocabulary import END_KEYS
from pipeline.manifest import read_manifest
from pipeline.text.embedded import EmbeddedText


def requantized(checkpoint: Path, engine: Path) -> Requantized:
    weights = _OwnWeights(checkpoint, engine)
    return Requantized(weights, weights.allowances, read_manifest(engine).options["gguf_type"], weights.file_type)


class _OwnWeights(Checkpoint):
    """The unquantized checkpoint, with each matrix replaced by that in the GGUF file, as gguf's own code expands it."""

    def __init__(self, checkpoint: Path, engine: Path) -> None:
        super().__init__(checkpoint)
        decoder = self.model.described()
        self._gains = RowGains.of(Checkpoint(checkpoint))
        file = gguf.GGUFReader(engine / MODEL_FILE)
        self.file_type = gguf.LlamaFileType(file.fields["general.file_type"].contents()).name.removeprefix("MOSTLY_")
        self._tensors = {tensor.name: tensor for tensor in file.tensors}
        embed, head = self.ends(decoder.embedding, decoder.head)
        # For each module: the file's tensor, that tensor's role and layer, and the module's rows in it.
        self._places: dict[str, tuple[str, str | None, int, slice]] = {head: ("output", None, 0, slice(None))}
        self._places[embed] = ("token_embd", None, 0, slice(None))  # also the head, if they are tied
        for layer, block in enumerate(decoder.blocks):
            for role, tensor in LAYOUTS[decoder.family].tensors.items():
                top = 0
                for part in block.linears[role].parts:
                    self._places[part.module] = (f"blk.{layer}.{tensor}", role, layer, slice(top, top + part.rows))
                    top += part.rows

    @property
    def allowances(self) -> dict[str, Allowance]:
        return {
            name: _allowance(self._tensors[f"{place[0]}.weight"].tensor_type) for name, place in self._places.items()
        }

    def module(self, name: str) -> Linear:
        stored = super().module(name)
        if name not in self._places:
            return stored
        tensor_name, role, layer, rows = self._places[name]
        tensor = self._tensors[f"{tensor_name}.weight"]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=torch.float32)
        if role is not None:
            # The writer's change of a matrix of row numbers shows where each row went, and of ones by what factor.
            numbers = torch.arange(len(values), dtype=torch.float64)[:, None]
            probe = Linear(kind="float", values=torch.cat([numbers, torch.ones_like(numbers)], 1))
            moved, gains = self._gains.linear(probe, role, layer).values.T
            values = (values / gains[:, None].float())[(moved / gains).argsort()]
        return replace(stored, values=values[rows])


def _allowance(kind: gguf.GGMLQuantizationType) -> Allowance:
    if kind.name in ("F32", "F16", "BF16"):
        return FLOAT
    worst, rms = TENSOR_ERRORS[kind.name]
    return Allowance(name=kind.name, group=gguf.GGML_QUANT_SIZES[kind][0], worst=worst, rms=rms)


@contextmanager
def embedded_text(engine: Path) -> Iterator[EmbeddedText | None]:
    """None if the file has no vocabulary. `build` has warned of that, and of rules that llama.cpp lacks."""
    known = read_manifest(engine).details["tokenizer"]
    if known["model"] == "none":
        yield None
        return
    with Model(engine / MODEL_FILE, vocab_only=True) as model:
        template = llama_cpp.llama_model_chat_template(model.handle, None)
        yield EmbeddedText(
            encode=partial(model.tokenize, special_tokens=False) if known["pre"] else None,
            empty_prompt=model.tokenize(""),
            chat_template=template.decode() if template else None,
            ends_answers=model.ends_answers,
            most_end_ids=len(END_KEYS),
        )
