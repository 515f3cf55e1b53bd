"""Engines under lm-evaluation-harness, against its own `hf` model."""

import json
import shutil

import pytest

from pipeline.cli.main import main
from pipeline.engines.opening import open_engine
from pipeline.errors import EnginesmithError
from pipeline.planning.pins import Pins
from pipeline.planning.task_sources import pin_tasks
from pipeline.settings import TaskSettings
from pipeline.tasks.answers import drawn
from pipeline.tasks.suite import answer_suite, write_suite
from pipeline.text.tokenizer import Tokenizer
from tests.support.harness_tasks import write_tasks
from tests.support.zoo import LIMITS

lm_eval = pytest.importorskip("lm_eval", reason="make install EXTRAS=tasks")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    # Listing the harness's own thousands of tasks takes longer than all else here.
    monkeypatch.setattr("lm_eval.tasks._index.TaskIndex.build", lambda *_: {})
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    found = write_tasks(tmp_path / "tasks")
    monkeypatch.chdir(tmp_path / "tasks")
    return found


def by_hf(zoo, paths, **options):
    arguments = {"pretrained": str(zoo.model()), "dtype": "float32", "max_length": LIMITS.max_input_len}
    paths = list(map(str, paths))
    return lm_eval.simple_evaluate("hf", arguments, paths, device="cpu", bootstrap_iters=0, **options)["samples"]


def answered(zoo, tmp_path, paths, **settings):
    settings = TaskSettings(**{"sources": tuple(map(str, paths)), "limit": None, "max_new_tokens": "auto"} | settings)
    write_suite(pin_tasks(settings, LIMITS.max_input_len, Pins({}, tmp_path / "memo")), tmp_path / "suite")
    shutil.rmtree(tmp_path / "tasks", ignore_errors=True)
    folder = zoo.build("openvino", zoo.model())[0]
    with open_engine(folder) as runner:
        return answer_suite(tmp_path / "suite", runner, Tokenizer.read(folder))


def test_a_copied_task_gives_each_sample_the_result_of_hf(zoo, files, tmp_path, monkeypatch):
    paths = [files["choose"], files["write"]]
    theirs = by_hf(zoo, paths, samples=dict.fromkeys(("choose", "write"), drawn(12, 9)))
    monkeypatch.chdir(tmp_path)
    ours = answered(zoo, tmp_path, paths, limit=9)
    assert [one.score for one in ours["choose"]] == [sample["acc"] for sample in theirs["choose"]]
    assert [one.score for one in ours["choose"]] == [one.text == one.expected for one in ours["choose"]]
    assert [(one.text, one.score) for one in ours["write"]] == [(s["resps"][0][0], s["even"]) for s in theirs["write"]]
    assert all({one.score for one in answers} == {0, 1} for answers in ours.values())


@pytest.mark.parametrize("chat", [False, True])
def test_the_command_line_gives_the_responses_of_hf(zoo, files, tmp_path, monkeypatch, chat):
    from lm_eval.api.registry import model_registry

    monkeypatch.setattr("sys.argv", [])
    theirs = by_hf(zoo, files.values(), apply_chat_template=chat)
    monkeypatch.setattr(model_registry, "_objs", dict(model_registry._objs))  # it takes a name once in a process
    folder = zoo.build("openvino", zoo.model())[0]
    command = ["lm-eval", "--model", "enginesmith", "--model_args", f"engine_dir={folder}", "--log_samples"]
    command += ["--output_path", str(tmp_path / "out"), "--tasks", *map(str, files.values())]
    assert main(command + ["--apply_chat_template"] * chat) == 0
    for name, samples in theirs.items():
        (log,) = (tmp_path / "out").rglob(f"samples_{name}_*.jsonl")
        for ours, sample in zip(map(json.loads, log.read_text().splitlines()), samples, strict=True):
            if name == "write":
                assert ours["resps"] == sample["resps"]
            elif name == "read":
                assert float(ours["resps"][0][0]) == pytest.approx(sample["resps"][0][0], abs=0.01)
            else:
                totals = [total for total, _ in sample["filtered_resps"]]
                assert [float(total) for total, _ in ours["filtered_resps"]] == pytest.approx(totals, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include: read.yaml\ntask: a", "no score for each sample"),
        ("include: choose.yaml\nunsafe_code: true", "runs the code"),
        ("include: choose.yaml\ndoc_to_choice: '{{absent}}'", "failed on choose: .*absent"),
        ("include: choose.yaml\ndataset_kwargs: {data_files: absent.jsonl}", "no file matches absent.jsonl"),
        ("include: write.yaml\ngeneration_kwargs: {until: [], max_gen_toks: 4, min_p: 0.1}", "min_p is not supported"),
        ("include: bad.yaml", "includes itself"),
        ("include: common.yaml", "names no `task`"),
        ("task: [", "not valid YAML"),
    ],
)
def test_a_task_that_cannot_be_judged_is_refused(zoo, files, tmp_path, monkeypatch, text, message):
    (tmp_path / "tasks/bad.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EnginesmithError, match=message):
        answered(zoo, tmp_path, ["tasks/bad.yaml"])


def test_a_name_is_looked_up_among_the_harnesss_tasks(zoo, files, tmp_path, monkeypatch):
    from lm_eval.tasks._index import TaskIndex

    index = {"choose": TaskIndex.entry_from_path(shutil.copytree(".", tmp_path / "harness") / "choose.yaml")}
    monkeypatch.setattr(TaskIndex, "build", lambda *_: index)
    monkeypatch.chdir(tmp_path / "harness")
    assert len(answered(zoo, tmp_path, ["choose"])["choose"]) == 12
    with pytest.raises(EnginesmithError, match="Did you mean choose"):
        answered(zoo, tmp_path, ["chose"])
