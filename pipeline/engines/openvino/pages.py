"""A KV cache in pages of 32 tokens, in the layout of OpenVINO's PagedAttention. Beams share their full pages."""

from collections.abc import Sequence
from itertools import count

import numpy as np

PAGE = 32


class Pages:
    def __init__(self, layouts: dict[str, tuple[list[int], np.dtype]]) -> None:
        """`layouts` has the shape of one page, [kv_heads, PAGE, head_dim], and its type for each of the tensors."""
        self.tensors = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in layouts.items()}
        self.size = 1
        self.start(1)

    def start(self, rows: int) -> None:
        self.tables: list[list[int]] = [[] for _ in range(rows)]  # the pages of each row, in order
        self.lengths = [0] * rows

    def reserve(self, row: int, tokens: int) -> int:
        """Lengthen a row, and return the position of its first new token. This may replace the tensors."""
        first = self.lengths[row]
        self.lengths[row] += tokens
        if missing := _pages_for(self.lengths[row]) - len(self.tables[row]):
            self.tables[row] += self._take(missing)
        return first

    def reorder(self, parents: Sequence[int]) -> None:
        """A parent's first child takes over its last page. Further children copy that page, unless it is full."""
        self.tables = [list(self.tables[parent]) for parent in parents]
        self.lengths = [self.lengths[parent] for parent in parents]
        for row, parent in enumerate(parents):
            if parent in parents[:row] and self.lengths[row] % PAGE:
                (copy,) = self._take(1)
                for tensor in self.tensors.values():
                    tensor[copy] = tensor[self.tables[row][-1]]
                self.tables[row][-1] = copy

    def read(self, name: str) -> np.ndarray:
        """The only row, as float32 [kv_heads, tokens, head_dim]."""
        return np.concatenate(self.tensors[name][self.tables[0]], axis=1, dtype=np.float32)[:, : self.lengths[0]]

    def rewrite(self, contents: dict[str, np.ndarray]) -> None:
        """Replace the only row by a shorter one. Each tensor is given as `read` returns it."""
        length = next(iter(contents.values())).shape[1]
        table = self.tables[0][: _pages_for(length)]
        for name, values in contents.items():
            padded = np.pad(values, ((0, 0), (0, -length % PAGE), (0, 0)))
            self.tensors[name][table] = np.split(padded, len(table), axis=1) if table else 0
        self.tables = [table]
        self.lengths = [length]

    def _take(self, pages: int) -> list[int]:
        """Free pages, zeroed: the kernel weighs a page's unused tokens by zero, which does not clear a NaN."""
        used = {page for table in self.tables for page in table}
        free = (page for page in count() if page not in used)
        taken = [next(free) for _ in range(pages)]
        if taken[-1] >= self.size:
            self._grow(max(2 * self.size, taken[-1] + 1))
        for tensor in self.tensors.values():
            tensor[taken] = 0
        return taken

    def _grow(self, size: int) -> None:
        for name, tensor in self.tensors.items():
            self.tensors[name] = np.zeros((size, *tensor.shape[1:]), tensor.dtype)
            self.tensors[name][: self.size] = tensor
        self.size = size


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
