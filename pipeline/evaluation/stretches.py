"""Holds the engine to the recorded models stretch by stretch, so that a local fault cannot vanish in a mean."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.evaluation.fidelity import Scores, score_text
from pipeline.evaluation.findings import faults, worst
from pipeline.evaluation.generation import mean_kl
from pipeline.evaluation.recording import Head
from pipeline.goldens.choices import ending_fault
from pipeline.results import Finding
from pipeline.runtime.runner import BASE, Prompt, Runner, Sampling

_SHORT = 16
_LONG = 256
_SPAN = 32


def far_window(windows: np.ndarray, prefix: Sequence[int], length: int) -> list[int]:
    """`length` tokens: the evaluation text, and then seeded spans of it again, the first from its very start.

    A model predicts a repeated span by finding it, so the last quarter depends on attention over the whole distance.
    """
    text = windows[:, len(prefix) :].flatten().tolist()[: max(length * 3 // 4, 1)]
    ids = [*prefix, *text, *text[:_SPAN]]
    random = np.random.default_rng(0)
    while len(ids) < length:
        start = random.integers(len(text))
        ids += text[start : start + _SPAN]
    return ids[:length]


def check_windows(scores: Scores, length: int, label: str) -> Iterator[Finding]:
    """`scores` are of windows of `length` tokens, with a simulation."""
    values: dict[str, float] = {}
    for window, kl in enumerate(scores.kl["engine"].reshape(-1, length - 1)):
        values |= {f"{where} of window {window}": value for where, value in _means(kl, _SHORT).items()}
    yield worst(f"{label}engine.stretches", "short_kl", values)
    # The KL weighs a token by its probability, so it cannot see a damaged row of the head that no text calls for.
    assert scores.token_errors is not None
    errors = scores.token_errors / len(scores.kl["engine"])
    errors = np.abs(errors - np.median(errors))
    token = int(errors.argmax())
    yield worst(f"{label}engine.vocabulary", "logits", {f"the mean error of the logit of token {token}": errors[token]})


def check_texts(runner: Runner, texts: Sequence[Prompt], states: np.ndarray, head: Head) -> Finding:
    """Golden texts have special tokens, which the evaluation text lacks. `states` has those of each in turn."""
    values: dict[str, float] = {}
    first = 0
    for number, text in enumerate(texts):
        own = states[first : first + len(text.ids)]
        first += len(text.ids)
        text = Prompt(text.ids[: runner.longest_text], text.adapter)
        kl = Scores.joined(score_text(runner, text, {"simulated": own}, {"simulated": head}, decoded=0)).kl["engine"]
        values |= {f"{where} of golden text {number}": value for where, value in _means(kl, _SHORT).items()}
    return worst("goldens.logits", "short_kl", values)


def check_far(
    runner: Runner, text: Prompt, states: dict[str, np.ndarray], heads: dict[str, Head], label: str
) -> Iterator[Finding]:
    kl = Scores.joined(score_text(runner, text, states, heads)).kl
    if "engine" in kl:
        yield worst(f"{label}far.engine", "long_kl", _means(kl["engine"], _LONG))
        yield worst(f"{label}far.stretches", "short_kl", _means(kl["engine"], _SHORT))
    if "quantization" in kl:
        yield worst(f"{label}far.quantization", "total_kl", _means(kl["quantization"], _LONG), "quantization")
    elif "total" in kl:
        yield worst(f"{label}far.total", "total_kl", _means(kl["total"], _LONG), None)


def check_longest_prompt(runner: Runner, ids: list[int], states: np.ndarray, head: Head | None) -> Iterator[Finding]:
    """A prompt goes in by another way than a text to score. `head` is the simulation's, if there is one."""
    length = min(runner.limits.max_input_len, len(ids), runner.limits.max_seq_len - 1)
    steps = min(runner.limits.max_seq_len - length, 2)
    sampling = Sampling(max_new_tokens=steps, ignore_end=True, keep_logits=True)
    (completion,) = runner.generate([Prompt(ids[:length], BASE)], sampling)
    assert completion.logits is not None
    wrong = ending_fault(completion.beams[0], sampling, ())
    yield faults("far.answer", [wrong] if wrong else [], f"a prompt of {length} tokens is answered")
    if head:
        kl = mean_kl(head.logits(states[length - 1 : length]).cpu().numpy(), completion.logits[:1])
        yield worst("far.prompt", "short_kl", {f"the first token after a prompt of {length}": kl})


def _means(kl: np.ndarray, size: int) -> dict[str, float]:
    """Over stretches of at least `size` positions, or over all if there are fewer."""
    stretches = np.array_split(np.arange(len(kl)), max(len(kl) // size, 1))
    return {f"positions {stretch[0]} to {stretch[-1]}": float(kl[stretch].mean()) for stretch in stretches}
