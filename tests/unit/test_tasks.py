"""Task files, their checks, and the statistics of a drop."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from pipeline.engines.opening import open_engine
from pipeline.errors import ArtifactError, InputError
from pipeline.evaluation.tasks import judge_tasks, task_warnings
from pipeline.runtime.likelihood import Branch, in_batches
from pipeline.runtime.runner import BASE, Prompt
from pipeline.tasks import checks
from pipeline.tasks.answers import Answer, drawn
from pipeline.tasks.candidate import RunnerCandidate
from pipeline.tasks.own import answer_records
from pipeline.tasks.pairing import Pairs, p_value, pair_up
from pipeline.tasks.records import read_records
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.project import ROOT

GOOD = {"prompt": "a", "contains": "b"}


def records(folder, *values):
    (folder / "task.jsonl").write_text("".join(json.dumps(value) + "\n" for value in values))
    return read_records(folder / "task.jsonl")


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ({"contains": "Paris"}, ["It is Paris."], ["paris", ""]),
        ({"contains": " 6 "}, ["6", "at 6 pm"], ["16"]),
        ({"equals": 42}, [" 42\n"], ["42.", "4"]),
        ({"regex": r"^\d+$"}, ["12\n"], ["a12"]),
        ({"json_schema": {"type": "number"}}, ["1.5"], ["NaN", '"1"', "```\n1\n```", "[" * 5000]),
        ({"json_schema": {"$ref": "#/$defs/a", "$defs": {"a": {"required": ["b"]}}}}, ['{"b": 1}'], ["{}"]),
        ({"choices": ["x", "y"], "gold": 1}, ["y"], ["x"]),
        ({"choices": ["x", "y"], "gold": 1.0}, ["y"], ["x"]),
        ({"choices": [1, 0], "gold": "1", "regex": None}, ["1"], ["0"]),
    ],
)
def test_each_check_tells_right_from_wrong(tmp_path, check, right, wrong):
    (record,) = records(tmp_path, {"prompt": "a"} | check)
    assert [answer for answer in right + wrong if record.test(answer)] == right


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "contain": "b"}, "did you mean contains"),
        ({"prompt": "a"}, "none of `contains`"),
        ({"contains": "b"}, "none of `messages`, `conversations`, `conversation`, `instruction`, `prompt`"),
        (GOOD | {"equals": "b"}, "both `contains` and `equals`"),
        (GOOD | {"gold": 0}, "go together"),
        (GOOD | {"contains": ""}, "is empty"),
        (GOOD | {"contains": ["a", "b"]}, "no text"),
        (GOOD | {"prompt": "\ud800"}, "surrogate"),
        ("a", "no JSON object"),
        ({"messages": [{"role": "assistant", "content": "a"}], "equals": "a"}, "ends with the assistant"),
        ({"prompt": "a", "regex": "("}, "no pattern"),
        ({"prompt": "a", "regex": "\bword\b"}, "backspace"),
        ({"prompt": "a", "json_schema": {"type": "text"}}, "no valid schema"),
        ({"prompt": "a", "json_schema": {"$ref": "other.json"}}, "does not hold"),
        ({"prompt": "a", "choices": ["x"], "gold": 0}, "two or more"),
        ({"prompt": "a", "choices": ["x", "y"], "gold": 2}, "none of the 2 choices"),
        ({"prompt": "a", "choices": ["x", "y"], "gold": True}, "none of the 2 choices"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(InputError, match=f"task.jsonl, line 2: .*{message}"):
        records(tmp_path, GOOD, record)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["$ref", "$schema", "type"]), inner),
)


@given(st.sampled_from([*checks.KINDS, "choices", "messages"]), JSON, JSON)
def test_any_record_is_read_or_refused(tmp_path_factory, key, value, gold):
    fields = {"prompt": "a", key: value, "gold": gold if key == "choices" else None}
    try:
        (record,) = records(tmp_path_factory.mktemp("task"), fields)
        assert record.test("1") in (True, False)
    except InputError as error:
        assert "line 1" in error.problem


@pytest.mark.parametrize("check", [{"regex": "(a+)+$"}, {"json_schema": {"pattern": "(a+)+$"}}])
def test_a_pattern_that_never_finishes_is_stopped(tmp_path, monkeypatch, check):
    monkeypatch.setattr(checks, "_LIMIT_S", 1)
    (record,) = records(tmp_path, {"prompt": "a"} | check)
    with pytest.raises(InputError, match="line 1: the check was stopped"):
        record.test(f'"{"a" * 80}!"')


def test_the_example_has_every_check():
    keys = {key for line in (ROOT / "conf/data/support.jsonl").read_text().splitlines() for key in json.loads(line)}
    assert keys >= {*checks.KINDS, "choices", "messages"} and read_records(ROOT / "conf/data/support.jsonl")


def test_answers_are_those_of_transformers_through_its_chat_template(zoo, tmp_path):
    from transformers import AutoTokenizer

    theirs, model = AutoTokenizer.from_pretrained(zoo.model()), zoo.original(zoo.model()).model
    values, expected = [], []
    for seed, prompt in enumerate(sentence[:40] for sentence in tiny.sentences(5, seed=4)):
        messages = [{"role": "user", "content": prompt}]
        ids = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = model.generate(torch.tensor([ids]), max_new_tokens=6, eos_token_id=tiny.END)[0, len(ids) :]
        choices = [sentence[:8].strip() for sentence in tiny.sentences(3, seed=seed)]
        losses = []
        for ending in (theirs.encode(choice, add_special_tokens=False) for choice in choices):
            labels = torch.tensor([[-100] * len(ids) + ending])
            losses.append(model(torch.tensor([ids + ending]), labels=labels).loss * len(ending))
        values += [{"prompt": prompt, "contains": "e"}, {"messages": messages, "choices": choices, "gold": 0}]
        expected += [theirs.decode(answer, skip_special_tokens=True), choices[np.argmin(losses)]]
    folder = zoo.build("openvino", zoo.model())[0]
    with open_engine(folder) as runner:
        candidate = RunnerCandidate.of(runner, Tokenizer.read(folder), BASE, 256)
        assert [one.text for one in answer_records(records(tmp_path, *values), candidate, 6, "task")] == expected
        with pytest.raises(InputError, match=r"(?s)line \d+ has .*tasks.max_new_tokens"):
            answer_records(records(tmp_path, *values), candidate, 200, "task")


def test_an_engine_reads_a_shared_prompt_once(zoo, monkeypatch):
    (ids,) = tiny.token_rows([40])
    with open_engine(zoo.build("openvino", zoo.model())[0]) as runner:
        fed, infer = [], runner.stepper._infer
        monkeypatch.setattr(runner.stepper, "_infer", lambda rows, *more: fed.extend(rows) or infer(rows, *more))
        runner.logprobs([Prompt(ids)] * 4, tiny.token_rows([3, 1, 4, 2]))
    assert list(map(len, fed)) == [40, 2, 3, 1]


ROWS = st.lists(st.integers(0, 2), min_size=1, max_size=2).map(tuple)


@given(st.lists(st.builds(Branch, st.integers(-1, 0), ROWS, ROWS), max_size=30), st.integers(1, 5))
def test_batches_hold_each_branch_once_and_fit(branches, size):
    batches = list(in_batches(branches, lambda batch: len(batch) <= size))
    assert sorted(repr(branch) for batch in batches for branch in batch) == sorted(map(repr, set(branches)))
    assert all(0 < len(batch) <= size and len({branch.adapter for branch in batch}) == 1 for batch in batches)


def test_a_limit_draws_a_sample_that_a_larger_one_keeps():
    assert drawn(100, 5) == drawn(100, 5) != list(range(5))
    assert set(drawn(100, 5)) < set(drawn(100, 20))
    assert drawn(3, 9) == drawn(3, None) == [0, 1, 2]


@given(st.integers(0, 2000), st.integers(1, 2000))
def test_the_p_value_is_scipys(lost, gained):
    assert p_value(lost, gained) == pytest.approx(binomtest(lost, lost + gained).pvalue, rel=1e-6, abs=1e-200)


def pairs(lost, gained, right, wrong=0):
    def answers(scores):
        return [
            Answer(sample=f"line {line}", digest=str(line), prompt=f"fact {line}", expected="", text="no", score=score)
            for line, score in enumerate(scores, 1)
        ]

    rest = [1.0] * right + [0.0] * wrong
    return Pairs(answers([1.0] * lost + [0.0] * gained + rest), answers([0.0] * lost + [1.0] * gained + rest))


@pytest.mark.parametrize(("drop", "gained"), [(0.05, 0), (0.05, 5), (0.2, 2)])
def test_the_samples_needed_do_find_such_a_drop(drop, gained):
    needed = pairs(gained, gained, 100 - 2 * gained).samples_needed(drop)
    shares = [drop + gained / 100, gained / 100, 1 - drop - gained / 50]
    trials = np.random.default_rng(0).multinomial(needed, shares, 500).tolist()
    assert 0.7 < np.mean([p_value(lost, won) < 0.05 for lost, won, _ in trials]) < 0.9


def test_the_gate_fails_a_drop_above_the_limit_and_says_what_the_samples_can_tell():
    tasks = {"edge": pairs(1, 0, 19), "facts": pairs(3, 0, 13), "large": pairs(40, 10, 950), "hard": pairs(0, 0, 0, 9)}
    edge, facts, large, hard = judge_tasks(tasks, 0.05, "quantization")
    assert [check.passed for check in (edge, facts, large, hard)] == [True, False, True, True]
    for words in (
        "100.0% to 81.2%",
        "line 3, 'fact 3' got 'no'",
        "could be chance (p = 0.25)",
        "16 samples are too few",
    ):
        assert words in facts.reason
    assert "is beyond chance" in large.reason and "1000 samples can tell" in large.reason
    score = tasks["large"].score
    assert (score.original, score.engine, score.samples, score.flips) == (0.99, 0.96, 1000, 50)
    (warning,) = task_warnings(tasks, 0.05)
    assert "0.0% on hard" in warning
    assert "switches it off" in next(judge_tasks(tasks, None, None)).reason


def test_answers_to_other_samples_are_never_paired():
    same = pairs(1, 0, 2)
    with pytest.raises(ArtifactError, match="data set has changed"):
        pair_up({"a": same.original}, {"a": [*same.engine[:2], replace(same.engine[2], digest="other")]})
