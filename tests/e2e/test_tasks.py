"""Tasks, from `dvc repro` to an export's test report."""

import csv
import json
import shutil
from xml.etree import ElementTree

import pytest

from pipeline.cli.main import main
from pipeline.runtime.runner import Prompt, Sampling
from pipeline.tasks.candidate import RunnerCandidate
from pipeline.text.tokenizer_import import import_tokenizer
from tests.support import tiny
from tests.support.harness_tasks import write_tasks

FACTS = "conf/data/facts.jsonl"
SCORES = "artifacts/metrics/tasks.json"


def write_facts(project, zoo, adapters=()):
    """Each asks for the answer of transformers, so the original gets them all."""
    tokenizer, oracle = import_tokenizer(zoo.model()), zoo.original(zoo.model(), adapters)
    lines = []
    for prompt in (f"<b>{sentence[:30]}" for sentence in tiny.sentences(16, seed=11)):
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
        (completion,) = oracle.generate([Prompt(ids, len(adapters) - 1)], Sampling(max_new_tokens=3))
        if answer := tokenizer.decode(completion.beams[0]).strip():
            lines.append(json.dumps({"prompt": prompt, "equals": answer}) + "\n")
    project.write(FACTS, "".join(lines))
    project.configure({"tasks.sources": [FACTS], "tasks.max_new_tokens": 3, "gate.max_task_drop": 0.3})
    return len(lines)


def test_a_coarse_build_fails_naming_what_it_lost_and_shares_the_originals_answers(project, zoo, tmp_path, monkeypatch):
    assert project.json(SCORES) == {}
    count = write_facts(project, zoo)
    passed = project.repro()
    assert passed.ran == {"task_reference", "tasks", "report"}
    assert "task    facts: " in passed.output and "too few to tell a drop of 0.3" in passed.output
    fine = project.json(SCORES)["facts"]
    assert fine.keys() == {"original", "engine", "samples", "flips", "p_value"}
    assert (fine["original"], fine["samples"]) == (1, count)
    project.commit()
    export = tmp_path / "export"
    project.enginesmith("export", str(export))

    # A random model's best tokens all but tie, so sound rounding changes many of them.
    coarse = project.dvc("exp", "run", "--name", "coarse", "-S", "quantize=int4", "-S", "gate.min_total_top1=null")
    assert "tasks" in coarse.ran and "task_reference" not in coarse.ran
    verdict, score = project.json("artifacts/metrics/verdict.json"), project.json(SCORES)["facts"]
    (failure,) = (check for check in verdict["checks"] if not check["passed"])
    assert (failure["name"], failure["blame"]) == ("tasks.facts", "quantization") and "Lost: line " in failure["reason"]
    page = project.read("artifacts/report/index.html")
    assert f"facts: {score['flips']} lost" in page and page.count("&lt;b&gt;") >= score["flips"] > 3
    assert "tasks.facts" in project.enginesmith("compare", "--csv", "all.csv", "--html", "all.html").output
    rows = csv.DictReader(project.read("all.csv").splitlines())
    assert {float(row["tasks.facts"]) for row in rows} == {fine["engine"], score["engine"]}
    assert "facts.engine" in project.dvc("exp", "show", "--csv").output

    shutil.rmtree(project.root)
    assert "| facts | 100.0% |" in (export / "README.md").read_text()
    verify = ["verify", "--engine_dir", str(export), "--junit", str(tmp_path / "junit.xml")]
    assert main(verify) == 0
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite[@name='tasks.facts']")
    assert (suite.get("tests"), suite.get("failures")) == (str(count + 1), "0")
    monkeypatch.setattr(RunnerCandidate, "write", lambda _, questions, *__: ["#"] * len(questions))
    assert main([*verify, "--no_tasks"]) == 0
    assert main(verify) == 1
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == count + 1
    (export / "tasks/original.json").unlink()
    assert main([*verify, "--no_tasks"]) == 1


def test_each_run_time_adapter_answers_own_and_harness_tasks(project, zoo):
    pytest.importorskip("lm_eval")
    adapters = [zoo.adapter(zoo.model(), seed=seed) for seed in range(2)]
    write_facts(project, zoo, adapters[:1])
    write_tasks(project.root / "conf/data/harness")
    project.configure({"tasks.sources": [FACTS, "conf/data/harness/choose.yaml"], "tasks.limit": 10}, quantize="none")
    project.configure({"lora.sources": list(map(str, adapters)), "engine.dtype": "float32"})
    project.repro("tasks")
    scores = project.json(SCORES)
    assert scores.keys() == {"facts", "choose", "facts/lora-1", "choose/lora-1"}
    assert {(score["samples"], score["flips"]) for score in scores.values()} == {(10, 0)}
    assert scores["facts"]["engine"] == 1 and scores["facts/lora-1"]["engine"] < 0.5
    project.write("conf/data/harness/rows-1.jsonl", project.read("conf/data/harness/rows-0.jsonl"))
    assert "task_reference changed" in project.enginesmith("stage", "configure").output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks.sources": ["conf/data/conversation.jsonl"]}, "conversation.jsonl, line 1: "),
        ({"tasks.sources": ["conf/data/support.jsonl"] * 2}, "two tasks named support"),
        ({"tasks.sources": ["conf/data/prompts.txt"]}, "prompts.txt, line 1: this is no JSON object"),
        ({"gate.max_task_drop": 0.1}, "tasks.sources is empty"),
        ({"gate.max_task_drop": 0, "reference.enabled": False}, "reference.enabled=false"),
    ],
)
def test_configure_refuses_what_cannot_be_checked(project, settings, message):
    project.configure(settings)
    assert message in project.enginesmith("stage", "configure", ok=False).output
