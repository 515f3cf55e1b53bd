"""Reads a GGUF file back, so that the gate can judge what llama.cpp's own quantizer and other programs will see."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import torch

from pipeline.checkpoints.allowances import FLOAT, Allowance
from pipeline.checkpoints.linear import Linear
from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.requantized import Requantized
from pipeline.engines.llama_cpp.engine import MODEL_FILE
from pipeline.engines.llama_cpp.folding import RowGains
from pipeline.engines.llama_cpp.layout import LAYOUTS
from pipeline.engines.llama_cpp.library import Model
from pipeline.engines.llama_cpp.names import LAYER_EMBEDDING, LAYER_PROJECTION, ROUTED, ROUTER, linear_names
from pipeline.engines.llama_cpp.tolerances import TENSOR_ERRORS, WEIGHTED_RMS
from pipeline.engines.llama_cpp.vocabulary import END_KEYS
from pipeline.manifest import read_manifest
from pipeline.text.embedded import EmbeddedText


def requantized(checkpoint: Path, engine: Path) -> Requantized:
    weights = _OwnWeights(checkpoint, engine)
    return Requantized(weights, weights.allowances, read_manifest(engine).options["gguf_type"], weights.file_type)


class _Place(NamedTuple):
    """Where the file holds a module."""

    tensor: str
    role: str | None = None  # of that tensor, if `RowGains` has rewritten it
    layer: int = 0
    top: int = 0  # the module's first row in it
    expert: int | None = None


class _OwnWeights(Checkpoint):
    """The unquantized checkpoint, with each matrix replaced by that in the GGUF file, as gguf's own code expands it."""

    def __init__(self, checkpoint: Path, engine: Path) -> None:
        super().__init__(checkpoint)
        self._gains = RowGains.of(Checkpoint(checkpoint))
        file = gguf.GGUFReader(engine / MODEL_FILE)
        self.file_type = gguf.LlamaFileType(file.fields["general.file_type"].contents()).name.removeprefix("MOSTLY_")
        self._tensors = {tensor.name: tensor for tensor in file.tensors}
        self._places = _places(self)

    @property
    def allowances(self) -> dict[str, Allowance]:
        return {
            name: _allowance(self._tensors[f"{place.tensor}.weight"].tensor_type, bool(self.info.recipe.importance))
            for name, place in self._places.items()
        }

    def module(self, name: str) -> Linear:
        stored = super().module(name)
        if (place := self._places.get(name)) is None:
            return stored
        tensor = self._tensors[f"{place.tensor}.weight"]
        data = tensor.data if place.expert is None else tensor.data[place.expert]
        values = torch.tensor(gguf.dequantize(data, tensor.tensor_type), dtype=torch.float32)
        if place.role:
            values = self._gains.undone(values, place.role, place.layer)[place.top : place.top + len(stored.values)]
        return replace(stored, values=values)


def _places(checkpoint: Checkpoint) -> dict[str, _Place]:
    """By module."""
    decoder = checkpoint.model.described()
    layout = LAYOUTS[decoder.family]
    embed, head = checkpoint.ends(decoder.embedding, decoder.head)
    places = {embed: _Place("token_embd")}
    if head != embed or "output" in layout.required:
        places[head] = _Place("output")
    if inputs := decoder.layer_inputs:
        places[inputs.embedding] = _Place(LAYER_EMBEDDING)
        places[inputs.projection.module] = _Place(LAYER_PROJECTION)
    for layer, block in enumerate(decoder.blocks):
        for role, tensor in linear_names(layout, block).items():
            top = 0
            for part in block.linears[role].parts:
                places[part.module] = _Place(f"blk.{layer}.{tensor}", role, layer, top)
                top += part.rows
        if block.experts:
            places[block.experts.router.scores.module] = _Place(f"blk.{layer}.{ROUTER}")
            for index, expert in enumerate(block.experts.routed):
                for role, tensor in ROUTED.items():
                    places[expert.linears[role].modules[0]] = _Place(f"blk.{layer}.{tensor}", expert=index)
    return places


def _allowance(kind: gguf.GGMLQuantizationType, weighted: bool) -> Allowance:
    if kind.name in ("F32", "F16", "BF16"):
        return FLOAT
    worst, rms = TENSOR_ERRORS[kind.name]
    plain = Allowance(name=kind.name, group=gguf.GGML_QUANT_SIZES[kind][0], worst=worst, rms=rms)
    # An importance matrix may give up a large weight in a column that matters little, so there whole rows count.
    return replace(plain, worst=1.3, rms=WEIGHTED_RMS * rms, row_rms=rms + 0.12) if weighted else plain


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
