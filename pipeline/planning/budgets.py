"""The budget of `quantize=auto`, from what is known before any weights move."""

import json
from collections.abc import Sequence
from typing import Any

from pipeline.budget import Budget
from pipeline.engines.base import Target
from pipeline.engines.registry import engine
from pipeline.files import read_json
from pipeline.planning.pins import Pins
from pipeline.quantization.units import model_units, require_room, small_tensor_bytes
from pipeline.sources.fetching import repository_file
from pipeline.sources.repository import VOCABULARY_FILES
from pipeline.specs import Repository

_TOKENIZER = "tokenizer.json"
_CONVERTED_TOKEN_BYTES = 70  # in the tokenizer.json that is made from any other kind of vocabulary, with its merges
_MANIFEST_BYTES = 10_000  # without its blocks
_MANIFEST_BLOCK_BYTES = 5_000


def resolve_budget(
    target: Target[Any], model: Repository, merged: Sequence[Repository], runtime: Sequence[Repository], pins: Pins
) -> Budget:
    """Raises a ConfigError if no engine is that small."""
    declared = engine(target.options.name)
    decoder = target.model.described()
    packaging = declared.packaging(target)
    sizes = {one.name: _file_sizes(one, pins, weights=one in runtime) for one in (model, *merged, *runtime)}
    tokenizer = max(files.get(_TOKENIZER, 0) for files in sizes.values()) or _CONVERTED_TOKEN_BYTES * decoder.vocab
    adapters = sum(sizes[one.name].get("weights", 0) for one in runtime)
    fixed = (
        small_tensor_bytes(decoder, packaging)
        + decoder.layers * (packaging.block_bytes + _MANIFEST_BLOCK_BYTES)
        + packaging.other_bytes
        + _MANIFEST_BYTES
        + packaging.tokenizer_copies * (tokenizer + sum(files["texts"] for files in sizes.values()))
        + packaging.token_bytes * decoder.vocab
        + int(packaging.adapter_copies * adapters)
    )
    budget = Budget(packaging=packaging, fixed_bytes=fixed, choices=declared.requirements(target).choices)
    require_room(model_units(decoder, target.recipe, budget), target.recipe, budget)
    return budget


def _file_sizes(repository: Repository, pins: Pins, *, weights: bool) -> dict[str, int]:
    """Of its tokenizer as we write it, of texts such as its licence and its template, and of its weights if asked."""

    def find() -> dict[str, int]:
        sizes = {"texts": 0, "weights": 0}
        for name in repository.files:
            if name == _TOKENIZER:
                content = read_json(repository_file(repository, name))
                merges = content.get("model", {}).get("merges") or []
                as_pairs = 4 * sum(isinstance(merge, str) for merge in merges)  # "a b" becomes ["a","b"]
                sizes[name] = len(json.dumps(content, separators=(",", ":"), ensure_ascii=False).encode()) + as_pairs
            elif name.endswith((".safetensors", ".bin")):
                sizes["weights"] += repository_file(repository, name).stat().st_size if weights else 0
            elif name not in VOCABULARY_FILES and not name.endswith((".py", ".index.json", "merges.txt")):
                sizes["texts"] += repository_file(repository, name).stat().st_size
        return sizes

    return pins.remember(["sizes", repository.plain(), weights], find)
