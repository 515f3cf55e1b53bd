"""Axes for the pages' SVG charts. The drawing is in `templates/chart.html`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

SMALLEST_KL = 1e-8  # below this a KL is rounding error, and a logarithmic axis has no place for zero


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: list[float]  # the first and last are its ends
    logarithmic: bool = False

    @classmethod
    def linear(cls, label: str, values: Sequence[float]) -> Self:
        """From zero, in at most five round steps."""
        return cls.around(label, [0, max(values) or 1])

    @classmethod
    def around(cls, label: str, values: Sequence[float]) -> Self:
        """From below the least to above the greatest, in about five round steps."""
        low = min(values)
        span = max(max(values) - low, max(values) / 10) or 1  # closer ticks would all have the same label
        unit = 10 ** math.floor(math.log10(span / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if span <= 5 * unit * factor)
        return cls(label, [step * index for index in range(math.floor(low / step), math.ceil((low + span) / step) + 1)])

    @classmethod
    def decades(cls, label: str, values: Sequence[float]) -> Self:
        powers = [math.log10(max(value, SMALLEST_KL)) for value in values]
        low = math.floor(min(powers))
        return cls(label, [10.0**power for power in range(low, max(math.ceil(max(powers)), low + 1) + 1)], True)

    def place(self, value: float) -> float:
        """From 0 to 1 along the axis."""
        low, high = self.ticks[0], self.ticks[-1]
        return math.log(max(value, low) / low, high / low) if self.logarithmic else (value - low) / (high - low)
