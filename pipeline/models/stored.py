"""Holds config.json to the tensors beside it. Where they disagree on what is stored, the tensors are right."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.models.decoder import Decoder, Model
from pipeline.models.published import has_towers, quantization, text_config, text_name
from pipeline.sources.configs import local_config
from pipeline.sources.tensor_files import FLOATS, Listing, list_tensors

Json = dict[str, Any]

MISMATCH = "Check that config.json and the weights belong to the same model."
UNUSED = "Mend config.json: a field such as attention_bias or quantization_config may be missing."
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte)\.weight$")
_BODY = re.compile(r"^(model|transformer)\.")  # a model that was saved without its head lacks this
_NUMBER = re.compile(r"\.\d+\.")


def stored_config(folder: Path) -> Json:
    return as_stored(local_config(folder), list_tensors(folder))


def as_stored(config: Json, tensors: Listing) -> Json:
    """With the type and the vocabulary of the tensors, and without a quantizer that left no trace in them."""
    tensors = _of_text_model(config, tensors)
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if len(tensor.shape) > 1 and not name.endswith("bias"):  # GPT-2 stores a mask under that name
            sizes[tensor.dtype] += math.prod(tensor.shape)
    if sizes and set(sizes) <= set(FLOATS):
        dtype = sizes.most_common(1)[0][0].replace("float64", "float32")
        spellings = [key for key in ("dtype", "torch_dtype") if key in config or key in text_config(config)]
        config = _changed(config, dict.fromkeys(spellings or ["dtype"], dtype), dropped="quantization_config")
    rows = [tensor.shape[0] for name, tensor in tensors.items() if _EMBEDDING.search(name) and len(tensor.shape) == 2]
    return with_vocabulary(config, rows[0]) if rows and rows[0] else config


def with_vocabulary(config: Json, rows: int) -> Json:
    return _changed(config, {"vocab_size": rows})


def check_tensors(model: Model, config: Json, tensors: Listing, source: str) -> None:
    """What names and shapes tell before the model is loaded. Loading checks the rest, such as experts."""
    tensors = {_BODY.sub("", name): tensor for name, tensor in _of_text_model(config, tensors).items()}
    for name, tensor in tensors.items():
        if ".lora_" in name or ".base_layer." in name:
            raise InputError(
                f"{source} holds an adapter that was never merged, with tensors such as {tensor.name}.",
                "Save the model after PEFT's `merge_and_unload`, or save the adapter alone and put it in lora.sources.",
            )
        require_whole(tensor.name, tensor.shape, source)
        if name.endswith("weight") and tensor.dtype.lower().startswith(("i", "u")) and not quantization(config):
            raise InputError(
                f"{source} is quantized already: {tensor.name} is {tensor.dtype}.", "Name the original model."
            )
    if isinstance(model, Decoder) and _BODY.sub("", f"{model.embedding}.weight") in tensors:
        for problem, remedy in _misfits(model, tensors):
            raise InputError(f"{source} {problem}.", remedy)


def require_whole(name: str, shape: list[int], source: str) -> None:
    if name.endswith("weight") and 0 in shape:
        raise InputError(
            f"{source}: {name} is empty, as when a model is saved while DeepSpeed or FSDP has it in shards.",
            "Gather the weights before saving; DeepSpeed's zero_to_fp32.py does that for a checkpoint.",
        )


def _misfits(model: Decoder, tensors: Listing) -> Iterator[tuple[str, str]]:
    kinds = {_NUMBER.sub(".", name) for name in tensors}
    shapes = {model.embedding: [model.vocab, model.hidden], model.head: [model.vocab, model.hidden]}
    biased = set()
    for linear in (linear for block in model.blocks for linear in block.dense_modules):
        shapes[linear.module] = [linear.rows, linear.columns]
        biased |= {linear.module} if linear.bias else set()
    for module, shape in shapes.items():
        name = _BODY.sub("", module)
        if found := tensors.get(f"{name}.weight"):
            if found.shape not in (shape, shape[::-1]):  # GPT-2 stores them transposed
                yield f"has {found.name} as {found.shape}, and by config.json it is {shape}", MISMATCH
        elif _NUMBER.sub(".", f"{name}.weight") in kinds:
            yield f"lacks {module}.weight, though config.json gives the model {model.layers} layers", MISMATCH
        elif module == model.head and not model.tied:
            yield (
                f"lacks {module}.weight",
                "If the head is the embedding, set tie_word_embeddings to true in config.json.",
            )
        if f"{name}.bias" in tensors and module not in biased:
            yield f"has the tensor {module}.bias, for which config.json gives the model no use", UNUSED


def _of_text_model(config: Json, tensors: Listing) -> Listing:
    if not has_towers(config):
        return tensors
    return {own: tensor for name, tensor in tensors.items() if (own := text_name(name))}


def _changed(config: Json, changes: Json, dropped: str = "") -> Json:
    kept = {key: value for key, value in config.items() if key != dropped}
    if has_towers(config):
        return kept | {"text_config": _changed(config["text_config"], changes, dropped)}
    return kept | changes
