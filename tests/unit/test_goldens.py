"""Golden arrays, fidelity figures and the verdict."""

from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.opening import open_engine
from pipeline.evaluation.fidelity import score
from pipeline.evaluation.quality import Fidelity, measure_quality
from pipeline.evaluation.reference import record_answers, record_text
from pipeline.evaluation.timing import median_ratio
from pipeline.evaluation.verdict import judge
from pipeline.files import folder_files
from pipeline.goldens.arrays import Case, first_difference, make_goldens
from pipeline.models.layered_original import LayeredOriginal
from pipeline.results import Distance, Finding, Quality, Speed
from pipeline.runtime.original import LayeredRunner
from pipeline.runtime.runner import Prompt
from pipeline.settings import GoldenSettings
from pipeline.specs import Thresholds
from pipeline.text.prompts import PromptEntry
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.comparing import kl
from tests.support.zoo import recipe_for

TOKENS = st.lists(st.integers(0, 4), min_size=1, max_size=5)  # so that the fill is often a real token too
SETTINGS = GoldenSettings(
    prompts="",
    chat_template=False,
    max_new_tokens=16,
    cases=((1, 1), (3, 1), (2, 2)),
    temperature=1.0,
    top_k=1,
    top_p=0.0,
    length_penalty=1.2,
    repetition_penalty=1.0,
    seed=0,
)
ENTRIES = [PromptEntry("here", ids=row) for row in tiny.token_rows([4, 9])]
WINDOWS = tiny.token_rows([48] * 3, seed=4)
STRICT = Thresholds(
    max_total_kl=1e-4, min_total_top1=0.99, max_engine_kl=1e-4, min_speedup=None, equal_tokens=True, engine_noise=1e-4
)
SPEED = Speed(
    first_token_ms=1,
    prefill_tokens_per_s=1,
    prefill_spread=0,
    decode_tokens_per_s=1,
    decode_spread=0,
    speedup=1.9,
    peak_memory_mb=1,
    engine_mb=1,
    hardware="",
)


@given(st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=2, max_size=2)), min_size=1, max_size=3))
def test_arrays_are_aligned_filled_and_read_back_by_their_lengths(tmp_path_factory, rows):
    folder, case = tmp_path_factory.mktemp("case"), Case(*map(list, zip(*rows, strict=True)))
    case.write(folder, 2)
    assert Case.read(folder, case.name) == case
    inputs, outputs = (np.load(folder / f"{kind}-BS{len(rows)}-BM2.npy") for kind in ("inputId", "outputId"))
    assert inputs.dtype == outputs.dtype == np.int32
    assert outputs.shape[2] == max(len(prompt + answer) for prompt, beams in rows for answer in beams)
    for row, (prompt, beams) in enumerate(rows):
        assert inputs[row].tolist() == prompt + [2] * (inputs.shape[1] - len(prompt))
        assert outputs[row, 1].tolist() == prompt + beams[1] + [2] * (outputs.shape[2] - len(prompt + beams[1]))


def test_fill_is_no_agreement():
    assert [first_difference([7, 8, 2], other) for other in ([7, 8, 2], [7, 9], [7, 8, 2, 2])] == [None, 1, 3]


def measured(zoo, folder, model, recipe, assistant=None):
    engine, checkpoint = zoo.build("openvino", model, recipe)
    tokenizer = Tokenizer.read(engine)
    for name in ("reference", "scratch"):
        (folder / name).mkdir()
    original = LayeredRunner(LayeredOriginal(model, "float32"), zoo.original(model).end_ids)
    record_text(original, np.array(WINDOWS), folder / "reference", assistant)
    record_answers(original, tokenizer, ENTRIES, SETTINGS, folder / "reference")
    with open_engine(engine) as runner:
        batches = make_goldens(runner, tokenizer, ENTRIES, SETTINGS, folder / "golden")
    fidelity = Fidelity(
        reference=folder / "reference",
        load_original=lambda dtype, device, *_: LayeredOriginal(model, dtype, device),
        checkpoint=Checkpoint(checkpoint),
        far_length=60,
        scratch=folder / "scratch",
    )
    return measure_quality(lambda: open_engine(engine), tokenizer, batches, fidelity).quality()


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's mappings")
def test_the_checkpoint_is_no_longer_mapped_when_the_engine_is_scored(zoo, tmp_path, monkeypatch):
    model = zoo.model(seed=11)  # no other test has mapped its checkpoint
    mapped = []

    def noting(*arguments):
        mapped.extend(mapping.path for mapping in psutil.Process().memory_maps())
        return score(*arguments)

    monkeypatch.setattr("pipeline.evaluation.quality.score", noting)
    measured(zoo, tmp_path, model, recipe_for("int8"))
    checkpoint = str(zoo.build("openvino", model, recipe_for("int8"))[1].resolve())
    assert mapped and not [path for path in mapped if path.startswith(f"{checkpoint}/")]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_float32_build_writes_the_very_files_of_transformers(zoo, tmp_path, family):
    quality = measured(zoo, tmp_path, zoo.model(family), recipe_for())
    ours, theirs = (folder_files(tmp_path / name) for name in ("golden", "reference/golden"))
    assert len(ours) == 17 and all(path.read_bytes() == theirs[name].read_bytes() for name, path in ours.items())
    assert Case.read(tmp_path / "golden", "BS3-BM1").prompts == [ENTRIES[row].ids for row in (0, 1, 0)]
    assert judge(quality, SPEED, STRICT).passed
    assert "assistant" not in quality.plain()


def test_the_figures_equal_a_direct_computation_and_name_the_first_difference(zoo, tmp_path):
    model, recipe = zoo.model(), recipe_for("int4")
    assistant = np.zeros(np.shape(WINDOWS), bool)
    assistant[0, :6] = True  # of which the first is predicted from nothing
    quality, oracle = measured(zoo, tmp_path, model, recipe, assistant), zoo.original(model)
    with open_engine(zoo.build("openvino", model, recipe)[0]) as runner:
        truth, engine = (np.concatenate([one.score(Prompt(row))[:-1] for row in WINDOWS]) for one in (oracle, runner))
    assert quality.total.kl == pytest.approx(kl(truth, engine), rel=1e-3)
    assert quality.total.top1 == pytest.approx((truth.argmax(-1) == engine.argmax(-1)).mean(), abs=1e-4)
    assert quality.assistant.tokens == 5
    assert quality.assistant.kl == pytest.approx(kl(truth[:5], engine[:5]), rel=1e-3)
    assert quality.assistant.top1 == pytest.approx((truth[:5].argmax(-1) == engine[:5].argmax(-1)).mean())

    losses = [oracle.model(input_ids=row, labels=row).loss.item() for row in torch.tensor(WINDOWS)[:, None]]
    assert quality.total.perplexity_original == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)

    found = quality.goldens.differences[0]
    theirs, ours = (Case.read(tmp_path / name, found.case) for name in ("reference/golden", "golden"))
    row, at = found.row, found.position
    expected, actual = theirs.answers[row][found.beam], ours.answers[row][found.beam]
    logits = oracle.score(Prompt(theirs.prompts[row] + expected[:at]))[-1]
    assert expected[:at] == actual[:at]
    assert found.margin == pytest.approx(logits[expected[at]] - logits[actual[at]], abs=1e-3)

    loose = replace(STRICT, max_total_kl=None, min_total_top1=None, equal_tokens=False)
    assert judge(quality, SPEED, loose).passed
    for change, blame in (
        ({"max_total_kl": 1e-3}, "quantization"),
        ({"min_total_top1": 0.999}, "quantization"),
        ({"equal_tokens": True}, "engine"),
        ({"min_speedup": 2.0}, "engine"),
    ):
        verdict = judge(quality, SPEED, replace(loose, **change))
        assert (verdict.passed, verdict.blame) == (False, (blame,))
    adapted = replace(quality.losses[None], engine=Distance(kl=0.01, top1=1))
    assert not judge(replace(quality, adapters={"0": adapted}), SPEED, loose).passed

    not_run = {skipped.name: skipped.reason for skipped in judge(quality, SPEED, loose).not_run}
    assert not_run["total.kl"] == "gate.max_total_kl=null switches it off"
    assert not_run["far.end"] == "the checks reached 60 of the engine's 127 positions"


def test_without_a_reference_the_verdict_says_so():
    verdict = judge(Quality(), SPEED, STRICT)
    assert verdict.passed and not verdict.fidelity_measured and "not measured" in verdict.reasons[0]


def test_a_ratio_that_would_mislead_is_withheld_and_fails_a_limit_on_speed():
    assert median_ratio(np.array([3.0, 3.1, 3.3]), waiting=0.02).value == 3.1
    assert "busy" in median_ratio(np.array([8.7, 8.8, 8.9]), waiting=0.4).note
    ratio = median_ratio(np.array([2.0, 3.0, 8.0]), waiting=0.0)
    assert ratio.value is None and "from 2.0 to 8.0" in ratio.note
    unsure = replace(SPEED, speedup=None, speedup_note=ratio.note)
    verdict = judge(Quality(), unsure, replace(STRICT, min_speedup=1.0))
    assert not verdict.passed and ratio.note in verdict.reasons[0]


@pytest.mark.parametrize(
    ("name", "hinted"), [("engine.stretches", True), ("far.stretches", True), ("far.total", False)]
)
def test_an_engine_that_strays_in_16_bits_is_told_of_float32_even_if_its_mean_is_within_the_limit(name, hinted):
    quality = Quality(findings=(Finding(name=name, measure="short_kl", value=0.3, detail=""),))
    verdict = judge(quality, SPEED, replace(STRICT, could_be_strict=True))
    assert not verdict.passed and any("engine.dtype=float32" in line for line in verdict.warnings) == hinted
