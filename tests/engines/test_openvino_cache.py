"""OpenVINO's 8-bit KV cache."""

from dataclasses import replace

import numpy as np

from pipeline.engines.opening import open_engine
from pipeline.runtime.runner import Prompt
from tests.support import tiny
from tests.support.comparing import GREEDY


def test_a_batch_after_a_single_row_has_the_logits_of_a_first_request(zoo):
    folder, _ = zoo.build("openvino", zoo.model(head_dim=64), dtype="auto", kv_cache_precision="u8")
    batch = [Prompt(row) for row in tiny.token_rows([44, 40], seed=5)]  # it just fits the memory that the row leaves
    sampling = replace(GREEDY, keep_logits=True)
    with open_engine(folder) as runner:
        first = runner.generate(batch, sampling)
    with open_engine(folder) as runner:
        runner.generate([Prompt(tiny.token_rows([44], seed=6)[0])], sampling)
        later = runner.generate(batch, sampling)
    for expected, actual in zip(first, later, strict=True):
        np.testing.assert_array_equal(actual.logits, expected.logits)
