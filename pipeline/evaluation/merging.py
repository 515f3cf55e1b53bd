"""Holds each merge of an adapter to PEFT's unmerged model. The reference is merged too, so it cannot show a fault."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.evaluation.findings import worst
from pipeline.evaluation.generation import mean_kl
from pipeline.models.adapter_files import adapter_listing, table_rows
from pipeline.models.adapting import attach_adapters
from pipeline.results import Finding
from pipeline.runtime.original import OriginalRunner
from pipeline.runtime.runner import Prompt

_POSITIONS = 64
_SHARE_OF_EFFECT = 0.001  # as a KL, so 3% of the change to the logits
_ROUNDING_KL = {"float32": 1e-6, "float16": 0.003, "bfloat16": 0.02}  # of two ways to the same sums


def check_merges(
    load: Callable[[Sequence[Path]], Any], adapters: Sequence[Path], ids: list[int], dtype: str
) -> Finding:
    """`load` gives the original with these adapters merged into it. One model is held at a time."""
    model = load(())
    # An adapter may add tokens, or drop the spare rows that follow the last.
    vocab = min(
        [len(model.get_input_embeddings().weight), *filter(None, map(table_rows, map(adapter_listing, adapters)))]
    )
    ids = [token % vocab for token in ids[:_POSITIONS]]
    before = _logits(model, Prompt(ids))
    shares = {}
    for number, adapter in enumerate(adapters):
        unmerged = _logits(attach_adapters(model, [adapter]), Prompt(ids, adapter=0))
        del model
        gc.collect()
        model = load(adapters[: number + 1])
        merged = _logits(model, Prompt(ids))
        allowed = _SHARE_OF_EFFECT * mean_kl(unmerged[:, :vocab], before[:, :vocab]) + _ROUNDING_KL[dtype]
        shares[f"merged adapter {number}, against PEFT's unmerged model"] = mean_kl(unmerged, merged) / allowed
        before = merged
    return worst("adapters.merged", "share", shares, "quantization")


def _logits(model: Any, prompt: Prompt) -> np.ndarray:
    return OriginalRunner(model, ()).score(prompt)
