"""For every size, the choice of one option from each group with the least sum of losses."""

from collections.abc import Sequence

import numpy as np

_BUCKETS = 1 << 16


class Knapsack:
    """Sizes count in buckets above each group's smallest. They are rounded up, so no choice exceeds its size."""

    def __init__(self, sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]]) -> None:
        bucket = max(1, sum(max(group) - min(group) for group in sizes) // _BUCKETS)
        self._costs = [[-((min(group) - size) // bucket) for size in group] for group in sizes]
        count = sum(map(max, self._costs)) + 1
        self.sizes = sum(map(min, sizes)) + bucket * np.arange(count)
        self.losses = np.zeros(count)  # the least, within each of those sizes
        self._picks = []
        for costs, own_losses in zip(self._costs, losses, strict=True):
            options = np.full((len(costs), count), np.inf)
            for option, cost, loss in zip(options, costs, own_losses, strict=True):
                option[cost:] = self.losses[: count - cost] + loss
            self._picks.append(options.argmin(0).astype(np.uint8))
            self.losses = options.min(0)

    def choice(self, place: int) -> list[int]:
        """The option of each group, at that place in `sizes`."""
        chosen = []
        for costs, picks in zip(reversed(self._costs), reversed(self._picks), strict=True):
            chosen.append(int(picks[place]))
            place -= costs[chosen[-1]]
        return chosen[::-1]
