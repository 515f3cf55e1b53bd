"""`enginesmith verify --url` passes a sound server, and names the fault that is planted in another."""

import json
import re
import shutil
import socket
from dataclasses import replace

import numpy as np
import pytest
import yaml

from pipeline.cli.main import main
from pipeline.engines.opening import open_engine
from pipeline.goldens.arrays import make_goldens, read_batches
from pipeline.manifest import read_manifest
from pipeline.planning.presets import DEFAULTS
from pipeline.runtime.runner import BASE, Prompt
from pipeline.serving.client import Server
from pipeline.serving.verifying import answer_on_server
from pipeline.settings import GoldenSection
from pipeline.specs import TaskSource, TaskSuite
from pipeline.tasks.suite import answer_suite, write_suite
from pipeline.text.prompts import read_prompts
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.serving import serving


def write_goldens(engine, folder, new_tokens):
    settings = GoldenSection.parse(yaml.safe_load(DEFAULTS.read_text())["golden"] | {"max_new_tokens": new_tokens})
    prompts = read_prompts(str(engine.parent / "prompts.txt"))
    with open_engine(engine) as runner:
        return make_goldens(runner, Tokenizer.read(engine), prompts, settings.arrays(), folder)


@pytest.fixture(scope="module")
def folder(zoo, tmp_path_factory):
    """With an adapter and goldens. A token that the model says is made an end token, so that an answer ends."""
    built = zoo.build("openvino", zoo.model(), adapters=(zoo.adapter(zoo.model()),))[0]
    folder = shutil.copytree(built, tmp_path_factory.mktemp("served") / "engine")
    (folder.parent / "prompts.txt").write_text("\n".join(tiny.sentences(3, seed=3)))
    said = next(batch for batch in write_goldens(folder, folder / "goldens", 10) if batch.adapter == 0).case.answers[0][
        0
    ][4]
    manifest = read_manifest(folder)
    replace(manifest, end_ids=(*manifest.end_ids, said)).write(folder)
    write_goldens(folder, folder / "goldens", 10)
    return folder


@pytest.fixture
def verify(folder, capsys):
    def run(url, *arguments, ok=True):
        status = main(["verify", "--engine_dir", str(folder), "--url", url, *arguments])
        output = "".join(capsys.readouterr())
        assert (status == 0) == ok, output
        return output

    return run


def test_a_sound_server_passes_for_the_base_model_and_the_adapter(folder, verify, tmp_path):
    with serving(folder, api_key="secret") as (url, _):
        output = verify(url, "--api_key", "secret", "--concurrency", "4", "--junit", str(tmp_path / "out.xml"))
        assert "refuses the API key" in verify(url, ok=False)
        assert "usually ends in /v1" in verify(url.removesuffix("/v1"), "--api_key", "secret", ok=False)
    assert "of the base model" in output and "of adapter 0" in output and "near-tie," not in output
    assert "4 at once" in output and "Time to first token" in output
    assert 'failures="0"' in (tmp_path / "out.xml").read_text()


@pytest.mark.parametrize("judge", [(), ("--no_engine",)])
def test_a_missing_adapter_is_named(folder, verify, judge):
    with serving(folder, models={"deployed": BASE}) as (url, _):
        assert "a missing adapter" in verify(url, *judge, ok=False)
        verify(url, "--adapter", "-1", *judge)


def test_another_template_is_named(folder, verify):
    with serving(folder, models={"deployed": 0}) as (url, service):
        own = service.queue.tokenizer
        service.queue.tokenizer = own.with_template("Question: {input_text} Answer:")
        assert "another template: the server made" in verify(url, ok=False)
        encode = own.encode_chat
        own.encode_chat = lambda messages: encode(messages)[::-1]
        service.queue.tokenizer = own
        assert "another template: given the golden's own tokens" in verify(url, ok=False)


def test_a_wrong_end_token_is_named_either_way(folder, verify):
    with serving(folder, models={"deployed": 0}) as (url, service):
        runner = service.queue.runner
        ends = runner.end_ids
        runner.end_ids = ends[:-1]
        assert "a wrong end token: the server goes on" in verify(url, ok=False)
        answer = next(batch for batch in read_batches(folder / "goldens") if batch.adapter == 0).case.answers[0][0]
        runner.end_ids = (*ends, answer[2])
        assert "a wrong end token or stop string: the server ends" in verify(url, ok=False)


@pytest.mark.parametrize("judge", [(), ("--no_engine",)])
def test_a_near_tie_passes_and_a_real_difference_does_not(folder, verify, monkeypatch, tmp_path, judge):
    """In one answer, the server takes the second best token for the last. The tolerance decides what that is."""
    tokenizer = Tokenizer.read(folder)
    with serving(folder, models={"deployed": BASE}) as (url, service):
        runner = service.queue.runner
        case = read_batches(folder / "goldens")[0].case
        ids, whole = case.prompts[0], case.answers[0][0]
        for size, logits in enumerate(runner.score(Prompt(ids + whole[:-1]))[len(ids) - 1 :], 1):
            second, best = np.argsort(logits)[-2:]
            answer = whole[:size]
            if all(re.fullmatch(r" ?[!-~]+", tokenizer.decode([token])) for token in (second, best)):
                break
        write_goldens(folder, tmp_path / "goldens", len(answer))
        lead = logits[best] - logits[second]
        generate = runner.generate

        def tipped(prompts, sampling, on_tokens):
            def tip(row, tokens):
                on_tokens(row, [*tokens[:-1], int(second)] if (prompts[0].ids, tokens) == (ids, answer) else tokens)

            return generate(prompts, sampling, tip)

        monkeypatch.setattr(runner, "generate", tipped)
        flags = (str(tmp_path / "goldens"), "--adapter", "-1", *judge)
        assert "1 near-tie" in verify(url, "--tolerance", str(1.1 * lead), *flags)
        assert "other weights or another precision" in verify(url, "--tolerance", str(0.9 * lead), *flags, ok=False)
        assert "1 different" in verify(url, "--exact", "--tolerance", "100", *flags, ok=False)


def test_a_server_that_is_not_there_and_flags_without_one(folder, verify, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot be reached" in verify(f"http://127.0.0.1:{closed.getsockname()[1]}/v1", ok=False)
    assert main(["verify", "--engine_dir", str(folder), "--concurrency", "2"]) == 1
    assert "Give --url" in capsys.readouterr().err


def test_tasks_get_the_same_answers_from_a_server_and_choices_need_its_log_probabilities(folder, tmp_path, monkeypatch):
    asked = tiny.sentences(2, seed=5)
    records = [{"prompt": asked[0], "contains": "e"}, {"prompt": asked[1], "choices": ["a river", "why"], "gold": 1}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, records)))
    source = TaskSource(kind="file", name="own", files={"own.jsonl": (str(tmp_path / "own.jsonl"), "")})
    tasks = shutil.copytree(folder, tmp_path / "export") / "tasks"
    write_suite(TaskSuite(sources=(source,), limit=None, max_new_tokens=6, positions=128), tasks)
    with open_engine(folder) as runner:
        expected = answer_suite(tasks, runner, Tokenizer.read(folder))
    left_out = []
    with serving(folder, models={"tuned": 0}) as (url, _):
        arguments = Server(url, None, {}, 2), {0: "tuned"}, tasks, read_manifest(folder)
        assert answer_on_server(*arguments, lambda *note: left_out.append(note)) == expected and not left_out
        monkeypatch.setattr("pipeline.serving.responses.Responder._logprobs", lambda *_: None)
        assert answer_on_server(*arguments, lambda *note: left_out.append(note)) == {"own": expected["own"][:1]}
    assert "1 records of own" in left_out[0][0]


def test_an_answer_that_is_cut_off_is_no_near_tie(folder, verify, monkeypatch):
    with serving(folder, models={"deployed": 0}) as (url, service):
        runner = service.queue.runner
        generate = runner.generate
        monkeypatch.setattr(
            runner, "generate", lambda ids, given, on: generate(ids, replace(given, max_new_tokens=2), on)
        )
        assert "it cut the answer off after 2 tokens" in verify(url, "--tolerance", "100", ok=False)
