"""Holds what each adapter changes in the engine to what it changes under PEFT.

A weak adapter moves the logits less than quantization does, so an engine could drop it and keep every KL within its
limit. The change itself shows that: noise is as often against it as with it.
"""

import numpy as np
import torch

from pipeline.evaluation.fidelity import Recorded
from pipeline.evaluation.findings import Result
from pipeline.evaluation.reference import states_file
from pipeline.results import Finding, NotRun
from pipeline.runtime.runner import BASE, Prompt, Runner

_POSITIONS = 256
_TOKENS = 32  # the likeliest at each position, under the adapter and without it


@torch.no_grad()
def check_effect(runner: Runner, adapter: int, ids: list[int], peft: Recorded, *, same_weights: bool) -> Result:
    """`peft` has the states of `ids` as its first window: the simulation's (`same_weights`), or else the original's."""
    name = f"adapters.{adapter}.effect"
    ids = ids[:_POSITIONS]
    base, adapted = (
        peft.head.logits(np.load(states_file(peft.folder, uid), mmap_mode="r")[0, : len(ids)]).cpu()
        for uid in (BASE, adapter)
    )
    probs, tokens = ((base.softmax(-1) + adapted.softmax(-1)) / 2).topk(min(_TOKENS, base.shape[1]))
    probs = probs.double() / probs.sum(1, keepdim=True)

    def centred(logits: torch.Tensor) -> torch.Tensor:
        kept = logits.gather(1, tokens).double()
        return kept - (kept * probs).sum(1, keepdim=True)

    def engine(uid: int) -> torch.Tensor:
        return centred(torch.from_numpy(np.concatenate(list(runner.score_slices(Prompt(ids, uid))))))

    def product(one: torch.Tensor, other: torch.Tensor) -> float:
        """Of a change with itself, this is twice the KL that it causes."""
        return float((one * other * probs).sum(1).mean())

    expected = centred(adapted) - centred(base)
    engine_base = engine(BASE)
    actual = engine(adapter) - engine_base
    size = product(expected, expected)
    noise = product(engine_base - centred(base), engine_base - centred(base))
    if size < 1e-10:
        return NotRun(name=name, reason="the adapter changes nothing under PEFT either")
    error = product(actual - expected, actual - expected)
    strength = product(actual, expected) / size
    # Two runs bring twice the noise of one; sound builds measure up to half of the 6 that is allowed. A tenth of the
    # effect is for adapters in 16 bits. Against the original, the adapter also acts on other weights than ours.
    allowed_error = 6 * noise + (0.01 if same_weights else 0.25) * size
    allowed_strength = (0.05 if same_weights else 0.3) + 6 * (2 * noise / size / len(ids)) ** 0.5
    share = max(error / allowed_error, abs(strength - 1) / allowed_strength)
    detail = f"its effect has {strength:.2f} of the strength of PEFT's, and is off by {(error / size) ** 0.5:.1%}"
    return Finding(name=name, measure="share", value=float(f"{share:.4g}"), detail=detail)
