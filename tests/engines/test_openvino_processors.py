"""OpenVINO's options for processors with VNNI or bfloat16."""

import numpy as np
import pytest

from pipeline import machine
from pipeline.engines.opening import open_engine
from pipeline.engines.openvino.engine import ENGINE
from pipeline.errors import UnsupportedError
from tests.support import tiny
from tests.support.comparing import TEXT, kl, simulated_logits
from tests.support.zoo import recipe_for

OLD = "Old (x86_64 avx2)"


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("option", [{"compute": "bf16"}, {"activation_group_size": 32}], ids=str)
def test_a_suggested_option_rounds_more_but_stays_near_the_checkpoint(zoo, option, paged):
    suggested = [one.override for one in ENGINE.suggestions(machine.hardware("cpu"))]
    if not all(f"engine.{key}={value}" in suggested for key, value in option.items()):
        pytest.skip("this processor has no kernels for it")
    distances = []
    for changes in ({}, option):
        folder, checkpoint = zoo.build("openvino", zoo.model(), recipe_for("int8"), dtype="auto", **changes)
        with open_engine(folder, run_time={"paged_attention": paged}) as runner:
            distances.append(kl(simulated_logits(checkpoint), runner.score(TEXT)))
    assert 10 * distances[0] < distances[1] < 0.005


@pytest.mark.parametrize("paged", [True, False])
def test_keys_in_bfloat16_are_moved_by_an_eviction(zoo, paged):
    """With one layer, a cached key depends on its own token alone."""
    folder, _ = zoo.build("openvino", zoo.model(num_hidden_layers=1), dtype="auto", compute="bf16")
    (tokens,) = tiny.token_rows([48], seed=5)
    with open_engine(folder, run_time={"paged_attention": paged}) as runner:
        stepper = runner.stepper
        stepper.start(1)
        stepper.extend([tokens[:4] + tokens[24:40]])
        expected = np.array(stepper.extend_scoring(tokens[40:]))
        stepper.start(1)
        stepper.extend([tokens[:40]])
        stepper.evict(4, 20)
        assert kl(expected, stepper.extend_scoring(tokens[40:])) < 1e-3


def test_a_bfloat16_engine_does_not_open_where_it_would_compute_otherwise(zoo, monkeypatch):
    folder, _ = zoo.build("openvino", zoo.model(), recipe_for("int8"), dtype="auto", compute="bf16")
    monkeypatch.setattr(machine, "cpu", lambda: OLD)
    with pytest.raises(UnsupportedError, match="neither AVX512-BF16 nor AMX"):
        open_engine(folder)
