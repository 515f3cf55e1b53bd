"""The paged cache against plain lists of what each row should hold."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engines.openvino.pages import PAGE, Pages

STEPS = st.lists(st.tuples(st.integers(1, 70), st.lists(st.integers(0, 9), min_size=1, max_size=5)), max_size=8)


@given(STEPS)
def test_rows_keep_their_own_tokens_through_growth_and_any_reordering(steps):
    pages = Pages({"keys": ([1, PAGE, 1], np.dtype("float32"))})
    rows = [[]]
    written = 0
    for tokens, parents in steps:
        for row, expected in enumerate(rows):
            first = pages.reserve(row, tokens)
            for position in range(first, first + tokens):
                written += 1
                pages.tensors["keys"][pages.tables[row][position // PAGE], 0, position % PAGE] = written
                expected.append(written)
        parents = [parent % len(rows) for parent in parents]
        pages.reorder(parents)
        rows = [list(rows[parent]) for parent in parents]
        held = [pages.tensors["keys"][table].flatten().tolist() for table in pages.tables]
        assert held == [row + [0] * (-len(row) % PAGE) for row in rows]
