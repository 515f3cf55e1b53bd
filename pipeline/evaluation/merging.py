"""Holds each merge of an adapter to PEFT's unmerged model. The reference is merged too, so it cannot show a fault."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pipeline.evaluation.findings import worst
from pipeline.evaluation.generation import mean_kl
from pipeline.memory import release_memory
from pipeline.models.adapter_files import adapter_listing, table_rows
from pipeline.models.layered import Layered
from pipeline.results import Finding
from pipeline.runtime.original import LayeredRunner
from pipeline.runtime.runner import BASE, Prompt

_POSITIONS = 64
_SHARE_OF_EFFECT = 0.001  # as a KL, so 3% of the change to the logits
_ROUNDING_KL = {"float32": 1e-6, "float16": 0.003, "bfloat16": 0.02}  # of two ways to the same sums


def check_merges(
    load: Callable[[Sequence[Path], Sequence[Path]], Layered], adapters: Sequence[Path], ids: list[int], dtype: str
) -> Finding:
    """`load` gives the original with some adapters merged into it, and others attached. One is held at a time."""
    # An adapter may add tokens, or drop the spare rows that follow the last.
    vocab = min([load((), ()).model.config.vocab_size, *filter(None, map(table_rows, map(adapter_listing, adapters)))])
    ids = [token % vocab for token in ids[:_POSITIONS]]

    def logits(merged: Sequence[Path], attached: Sequence[Path] = ()) -> np.ndarray:
        release_memory()
        return LayeredRunner(load(merged, attached)).score(Prompt(ids, 0 if attached else BASE))

    before = logits(())
    shares = {}
    for number, adapter in enumerate(adapters):
        unmerged = logits(adapters[:number], [adapter])
        merged = logits(adapters[: number + 1])
        allowed = _SHARE_OF_EFFECT * mean_kl(unmerged[:, :vocab], before[:, :vocab]) + _ROUNDING_KL[dtype]
        shares[f"merged adapter {number}, against PEFT's unmerged model"] = mean_kl(unmerged, merged) / allowed
        before = merged
    return worst("adapters.merged", "share", shares, "quantization")
