"""Approving goldens, replaying them, and exporting a build."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from pipeline.cli.main import main
from pipeline.engines.opening import open_engine
from pipeline.files import folder_files
from pipeline.formats import Quantization
from pipeline.goldens.arrays import Case
from pipeline.goldens.conversation import make_conversation_golden
from pipeline.goldens.expectations import Expectations, Expected
from pipeline.goldens.replay import replay
from pipeline.planning.approvals import approved_folder
from pipeline.runtime.runner import Prompt, Sampling
from pipeline.settings import ConversationSettings
from pipeline.specs import GoldenSpec
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny

APPROVED = "goldens/tiny/openvino-int8"


@pytest.fixture
def command(project, monkeypatch, capsys):
    """Runs `enginesmith` in this process, in the project."""
    monkeypatch.chdir(project.root)

    def run(*arguments, ok=True):
        status = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert status == (0 if ok else 1), output
        return output

    return run


@pytest.fixture(scope="module")
def engine(built_project):
    folder = built_project.root / "artifacts/engine"
    with open_engine(folder) as runner:
        yield runner, Tokenizer.read(folder)


def last_token_by_rank(folder, original, rank):
    """Replace the last token of BS1-BM1 by the original model's choice of that rank. Returns its margin there."""
    path = folder / "outputId-BS1-BM1.npy"
    array = np.load(path)
    logits = original.score(Prompt(array[0, 0, :-1].tolist()))[-1]
    own = array[0, 0, -1]
    array[0, 0, -1] = [token for token in np.argsort(-logits) if token != own][rank]
    path.unlink()
    np.save(path, array)
    return float(logits[own] - logits[array[0, 0, -1]])


def test_approved_goldens_gate_later_builds_until_a_change_is_approved(project, command, zoo):
    assert "Run `enginesmith approve` first" in command("verify", ok=False)
    command("approve")
    record = project.json(f"{APPROVED}/approval.json")
    assert record["format_version"] == 1 and record["target"]["recipe"]["format"] == "int8"
    assert {"name", "openvino"} <= set(record["platform"]) and record["settings"]["max_new_tokens"] == 8
    assert APPROVED in project.run("git", "status", "--porcelain", "--untracked-files=all").output
    assert "13 equal" in command("verify")

    margin = last_token_by_rank(project.root / APPROVED, zoo.original(zoo.model()), 0)
    output = command("verify", "--junit", "out/junit.xml", "--tolerance", 100, ok=False)
    assert "every token must be equal" in output and project.read("conf/data/prompts.txt").split("\n")[0] in output
    assert all(word in output for word in ("BS1-BM1 row 0: different", "new token 7", "expected", "got"))
    assert float(output.split("margin")[1].split()[0]) == pytest.approx(margin, abs=0.1)
    suite = ElementTree.parse(project.root / "out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("*/failure"))) == ("13", "1", 1)

    failed = project.repro(ok=False)
    assert failed.ran == {"report"} and "12 equal, 1 different" in failed.output
    assert "Changes from the approved goldens" in project.read("artifacts/report/index.html")
    assert "failed its verdict" in command("export", "release", ok=False)
    command("export", "release", "--force")
    assert "FAILED" in project.read("release/README.md")

    assert "Replaced" in command("approve")
    assert project.repro().ran == {"report"}
    assert project.json("artifacts/metrics/verdict.json")["checks"][-1]["name"] == "approved"


def test_on_another_platform_only_a_near_tie_passes(project, command, zoo):
    command("approve")
    record = project.json(f"{APPROVED}/approval.json")
    record["platform"]["name"] = "Another CPU"
    project.write(f"{APPROVED}/approval.json", json.dumps(record))
    margin = last_token_by_rank(project.root / APPROVED, zoo.original(zoo.model()), 5)
    assert margin > 0.2
    output = command("verify", "--tolerance", margin + 0.15)
    assert "name was Another CPU" in output and "12 equal, 1 near-tie" in output
    command("verify", "--tolerance", margin - 0.15, ok=False)
    command("verify", "--tolerance", margin + 0.15, "--exact", ok=False)
    last_token_by_rank(project.root / APPROVED, zoo.original(zoo.model()), -1)
    command("verify", ok=False)

    project.write(f"{APPROVED}/approval.json", json.dumps(record | {"format_version": 2}))
    assert "format version 2" in command("verify", ok=False)


def test_a_near_tie_does_not_excuse_the_rest_of_an_answer(engine):
    runner, tokenizer = engine
    prompt = tiny.token_rows([6])[0]
    logits = runner.score(Prompt(prompt))[-1]
    best, second = np.argsort(-logits)[:2].tolist()
    rest = runner.generate([Prompt([*prompt, second])], Sampling(max_new_tokens=3))[0].beams[0]
    worst = int(runner.score(Prompt([*prompt, second, *rest[:-1]]))[-1].argmin())

    def status(answer, **sampling):
        case = Expected(name="case", case=Case([prompt], [answer]), sampling=Sampling(max_new_tokens=4, **sampling))
        return replay(runner, tokenizer, Expectations([case]), logits[best] - logits[second] + 0.01).outcomes[-1].status

    assert status([[second, *rest]]) == "near-tie"
    assert status([[second, *rest[:-1], worst]]) == "different"
    assert status([[second, *rest]], top_k=5, top_p=0.9) == "near-tie"
    assert status([[second, *rest[:-1], worst]], top_k=5, top_p=0.9) == "different"
    beams = runner.generate([Prompt(prompt)], Sampling(max_new_tokens=4, num_beams=2))[0].beams
    assert status(beams, num_beams=2) == "equal"
    assert status([beams[0], [worst] * 4], num_beams=2) == "different"


def test_bare_arrays_are_read_without_lengths_or_settings(project, command, engine):
    bare = project.root / "bare"
    bare.mkdir()
    for path in (project.root / "artifacts/golden/tiny").glob("*putId-*"):
        shutil.copyfile(path, bare / path.name)
    assert "5 equal" in command("verify", bare, "--exact")

    path, end = bare / "outputId-BS2-BM1.npy", engine[0].end_ids[0]
    sound = np.load(path)
    ended_early = sound.copy()
    ended_early[:, 0, -3:] = end
    np.save(path, ended_early)
    assert f"(id {end})" in command("verify", bare, "--exact", ok=False)
    np.save(path, sound[::-1])
    assert "does not start with its prompt" in command("verify", bare, ok=False)
    np.save(path, sound.astype(np.float32))
    assert "Give integers" in command("verify", bare, ok=False)
    assert "holds no goldens" in command("verify", "conf", ok=False)


def test_a_conversation_is_replayed(project, command, engine):
    folder = project.root / "talk"
    shutil.copytree(project.root / "artifacts/golden/tiny", folder, copy_function=shutil.copyfile)
    golden = GoldenSpec.parse(project.json("artifacts/specs/golden.json")).golden
    talk = ConversationSettings(source="talk", turns=3, max_new_tokens=6, cache=32, sinks=4)
    make_conversation_golden(*engine, tiny.sentences(3), golden, talk, folder)
    assert "16 equal" in command("verify", folder, "--exact")
    path = folder / "conversation/outputId-BS3-BM1.npy"
    array = np.load(path)
    array[1, 0, np.load(folder / "conversation/inputLength-BS3-BM1.npy")[1]] ^= 1
    np.save(path, array)
    assert "conversation turn 1: different" in command("verify", folder, "--exact", ok=False)
    assert "1 not judged" in command("verify", folder)


def test_each_choice_of_precision_has_its_own_goldens_and_a_limit_does_not():
    def folder(merged=(), runtime=(), options=(), **recipe):
        recipe = Quantization(**{"format": "int8", "head": "int8"} | recipe)
        return approved_folder(
            "tiny", recipe, {"name": "openvino", "dtype": "auto"} | dict(options), {}, merged, runtime
        )

    assert folder() == folder(options={"max_batch_size": 9, "threads": 1}) == APPROVED
    variants = [
        folder(),
        folder(head="none"),
        folder(kv_cache="fp8"),
        folder(exclude=("a",)),
        folder(format="int4", group_size=32),
        folder(format="int4", group_size=64),
        folder(options={"dtype": "float32"}),
        folder(options={"kv_cache_precision": "u8"}),
        folder(options={"activation_group_size": 32}),
        folder(options={"compute": "bf16"}),
        folder(options={"name": "llama_cpp"}),
        folder(options={"name": "llama_cpp", "flash_attention": False}),
        folder(options={"name": "llama_cpp", "gguf_type": "Q4_0"}),
        folder(options={"name": "tensorrt_llm", "backend": "tensorrt"}),
        folder(options={"name": "tensorrt_llm", "backend": "pytorch"}),
        folder(merged=["a"]),
        folder(runtime=["a"]),
    ]
    assert len(set(variants)) == len(variants)


def test_goldens_that_stop_applying_are_named_and_can_be_required(project, command):
    command("approve")
    project.configure({"model.name": "renamed"})
    output = project.repro().output
    assert f"{APPROVED} does not apply" in output and "no approved goldens apply" in output
    project.configure({"gate.require_approved": True})
    assert "gate.require_approved is on" in project.repro(ok=False).output
    project.run("sh", "-c", output.partition("run: ")[2].splitlines()[0])
    assert "approved goldens" in project.repro().output.partition("checked")[2].splitlines()[0]


def test_a_replay_encodes_the_stored_prompt_again(project, command):
    command("approve")
    project.configure({"model.prompt_template": "Q: {input_text} A:"})
    project.repro(ok=False)
    failed = [check for check in project.json("artifacts/metrics/verdict.json")["checks"] if not check["passed"]]
    assert [check["name"] for check in failed] == ["approved"]


def test_a_bad_or_unfinished_build_is_not_approved(project, command):
    project.configure({"gate.max_total_kl": 1e-9})
    project.repro(ok=False)
    assert "total.kl" in command("approve", ok=False)
    assert not (project.root / "goldens").exists()
    command("approve", "--force")
    project.configure(quantize="int4")
    project.enginesmith("stage", "configure")
    assert "calibrate is out of date" in command("approve", "--force", ok=False)
    assert "calibrate is out of date" in command("export", "release", "--force", ok=False)


def test_an_export_runs_and_verifies_without_its_project(project, command, tmp_path, monkeypatch):
    answer = project.json("artifacts/golden/tiny/golden.json")["cases"][0]["answers"][0][0]
    release = tmp_path / "out/release"
    command("export", release)
    assert "not an empty folder" in command("export", release, ok=False)
    monkeypatch.chdir(release)
    shutil.rmtree(project.root)
    assert all(path.stat().st_nlink == 1 for path in folder_files(release).values())
    checked = subprocess.run(["sha256sum", "--check", "SHA256SUMS"], capture_output=True, text=True, check=True)
    assert len(checked.stdout.splitlines()) == len(folder_files(release)) - 1
    _, front, card = (release / "README.md").read_text().split("---\n", 2)
    assert "int8" in yaml.safe_load(front)["tags"]
    assert all(word in card for word in ("`tiny`", "no licence", "KL from the original", "enginesmith serve", "passed"))

    assert "every token must be equal" in command("verify", "--engine_dir", ".")
    given = ["--input_file", "goldens/inputId-BS1-BM1.npy", "--max_output_len", 8]
    assert answer[:4] in command("generate", "--engine_dir", ".", *given)
    for name in ("metrics/verdict.json", "openvino_model.bin"):
        sound = (release / name).read_bytes()
        (release / name).write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        assert f"{name} is damaged" in command("verify", "--engine_dir", ".", ok=False)
        (release / name).write_bytes(sound)
