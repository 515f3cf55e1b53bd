"""Warnings about the calibration text: that there is too little of it, or that the evaluation text repeats it."""

from collections.abc import Iterator, Sequence

import numpy as np

_RUN = 16  # tokens in a row; unrelated texts share shorter runs, such as idioms and lines of code
_NOTABLE_SHARE = 0.02  # of the evaluation tokens; a stray line of boilerplate is less, and hardly moves a mean


def size_warnings(shape: tuple[int, ...], asked: int, wanted_tokens: int) -> Iterator[str]:
    """`shape` is [samples, tokens] as they are used, `asked` the samples that the settings ask for."""
    size, length = shape
    too_few = 2 * size * length < wanted_tokens
    shortfall = f"{size * length} tokens, fewer than half of the {wanted_tokens} that the method wants"
    if size < asked:
        result = f": {shortfall}" if too_few else ""
        yield (
            f"The calibration text fills only {size} of {asked} samples of {length} tokens{result}. "
            "Give more text in quantize.calib.source."
        )
    elif too_few:
        yield f"Calibration uses {shortfall}. Raise quantize.calib.size or quantize.calib.length, or set both to auto."


def overlap_warnings(calibration: Sequence[int], evaluation: Sequence[int]) -> Iterator[str]:
    share = overlap_share(calibration, evaluation)
    if share >= _NOTABLE_SHARE:
        yield (
            f"{share:.0%} of the evaluation text is also in the calibration text, so the KL will look too good. "
            "Give evaluate.source text that quantize.calib.source does not have."
        )


def overlap_share(calibration: Sequence[int], evaluation: Sequence[int]) -> float:
    """The share of the evaluation tokens that lie in a run which the calibration tokens have too."""
    places: dict[tuple[int, ...], list[int]] = {}
    for start, run in enumerate(_runs(evaluation)):
        places.setdefault(run, []).append(start)
    shared = np.zeros(len(evaluation), bool)
    for run in _runs(calibration):
        for start in places.pop(run, ()):
            shared[start : start + _RUN] = True
    return float(shared.mean()) if len(shared) else 0.0


def _runs(ids: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(ids[start : start + _RUN]) for start in range(len(ids) - _RUN + 1))
