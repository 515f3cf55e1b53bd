"""What release 0.1.0 stored still opens, and what its manual said to type still runs.

The archive and the texts below are frozen. When one of these tests fails, mend the product.
"""

import io
import json
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from pipeline.cli.main import main
from pipeline.files import folder_files, sha256
from pipeline.graph import dvc_yaml
from pipeline.planning.composition import compose_params
from pipeline.planning.nesting import flatten
from pipeline.planning.presets import with_defaults
from tests.support.project import ROOT, Project

ARCHIVE = ROOT / "tests/released/format-1.tar.gz"
APPROVED = {
    "openvino": "goldens/tiny/openvino-int4_awq-g64-lora_fbce75",
    "llama_cpp": "goldens/tiny/llama_cpp-int4_awq-g32-lora_fbce75",
}
PYTHON_EXAMPLE = """
from pathlib import Path

from pipeline.engines.opening import open_engine
from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.runner import Prompt, Sampling

folder = Path("artifacts/engine")
tokenizer = Tokenizer.read(folder)
prompt = Prompt(tokenizer.encode_chat([{"role": "user", "content": "Name a river."}]))
with open_engine(folder) as runner:
    (completion,) = runner.generate([prompt], Sampling(max_new_tokens=20))
print(tokenizer.decode(completion.beams[0]))
"""
RUNNING_FLAGS = """
    --engine_dir --model_dir --data_type --prompt_template --tokenizer_dir --tokenizer --vocab_file --max_input_length
    --max_output_len --length_penalty --repetition_penalty --top_k --top_p --temperature --random_seed --stop_words
    --bad_words --lora_task_uids --lora_dir --streaming_interval --log_level --input_file
"""
FLAGS = {
    "generate": f"""{RUNNING_FLAGS} --input_text --input_tokens --no_prompt_template --no_add_special_tokens --num_beams
        --prompt_table_path --prompt_tasks --streaming --output_csv --output_npy --output_logits_npy --use_py_session
        --debug_mode""",
    "chat": f"{RUNNING_FLAGS} --only_n_first --streaming_llm_start_size --max_kv_cache_length",
    "approve": "--force",
    "export": "--force",
    "verify": "--engine_dir --junit --exact --tolerance --pad_id --max_new_tokens",
    "compare": "--sort --rev -A --all_commits --csv --html",
    "sweep": "--name --dry --cpus --address --remote --no_push_weights",
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The unpacked archive. Read-only."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder / "format-1"


def with_todays_code(project):
    project.environment["PYTHONPATH"] = str(ROOT)
    return project


@pytest.fixture(scope="module")
def rebuilt(released, warm_python):
    """The released project after one `dvc repro`. Read-only."""
    project = with_todays_code(Project(released / "project").copy(released.with_name("rebuilt")))
    project.use_python(warm_python)
    project.run("git", "init", "--quiet", "--initial-branch=main")
    project.commit()
    project.first_run = project.repro()
    project.changed = project.run("git", "diff", "--name-only").output.split()
    project.commit()
    return project


@pytest.fixture
def old_project(rebuilt, tmp_path, monkeypatch):
    project = with_todays_code(rebuilt.copy(tmp_path / "project"))
    monkeypatch.chdir(project.root)
    return project


@pytest.fixture
def typed(capsys):
    """Runs an `enginesmith` command line in this process, and returns what it printed."""

    def run(line):
        status = main(shlex.split(line)[1:])
        output = "".join(capsys.readouterr())
        assert status == 0, output
        return output

    return run


def approved_check(project):
    checks = project.json("artifacts/metrics/verdict.json")["checks"]
    return next(check for check in checks if check["name"] == "approved")


def test_the_archive_is_as_released():
    assert sha256(ARCHIVE) == "f7db8650ea667d391ce457641bf1555b3ea3d67380199ffa0aa7f27bc58fdb42"


def test_the_project_builds_as_it_is_and_replays_its_approved_goldens(rebuilt):
    assert "verdict passed" in rebuilt.first_run.output
    assert [name for name in rebuilt.changed if not name.startswith("artifacts/") and name != "dvc.lock"] == []
    check = approved_check(rebuilt)
    assert check["passed"] and APPROVED["openvino"] in check["reason"]


def test_the_project_keeps_its_stages_paths_and_metric_keys(rebuilt, released):
    stored = Project(released / "project")
    stages = {"download", "adapters", "quantize", "reference", "build", "golden", "evaluate", "benchmark", "report"}
    assert rebuilt.first_run.ran == stages
    for name in ("quality", "speed", "verdict"):
        path = f"artifacts/metrics/{name}.json"
        assert flatten(stored.json(path)).keys() <= flatten(rebuilt.json(path)).keys()
    arrays = folder_files(stored.root / APPROVED["openvino"]).keys() - {"approval.json"}
    assert arrays <= folder_files(rebuilt.root / "artifacts/golden/tiny").keys()
    paths = ["artifacts/report/index.html", "artifacts/reference/golden/outputId-BS1-BM1.npy"]
    paths += [f"artifacts/{name}" for name in folder_files(stored.root / "artifacts")]
    assert [path for path in paths if not (rebuilt.root / path).is_file()] == []


@pytest.mark.parametrize("engine", ["openvino", "llama_cpp"])
def test_an_export_verifies_and_generates(released, typed, tmp_path, monkeypatch, engine):
    pytest.importorskip(engine)
    monkeypatch.chdir(shutil.copytree(released / f"export-{engine.replace('_', '-')}", tmp_path / "export"))
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], check=True)
    assert "Passed" in typed("enginesmith verify --engine_dir .")
    assert "Output [Text 0 Beam 0]" in typed('enginesmith generate --engine_dir . --input_text "Hello"')
    for uid, goldens in ((-1, "goldens"), (0, "goldens/lora-0")):
        given = f"--input_file {goldens}/inputId-BS1-BM1.npy --lora_task_uids {uid} --max_output_len 8"
        typed(f"enginesmith generate --engine_dir . {given} --output_npy ../out.npy")
        assert np.load("../out.npy").tolist() == np.load(f"{goldens}/outputId-BS1-BM1.npy")[:, 0].tolist()


def test_the_python_example_gives_the_answer_of_generate(old_project, typed, capsys):
    exec(PYTHON_EXAMPLE, {})
    answer = capsys.readouterr().out.removesuffix("\n")
    assert answer and f'"{answer}"' in typed('enginesmith generate --input_text "Name a river." --max_output_len 20')


def test_the_manuals_commands_that_run_an_engine(old_project, typed, monkeypatch):
    assert "engine=openvino" in typed("enginesmith doctor")
    output = typed('enginesmith generate --input_text "Name a river." "Why is ice slippery?" --max_output_len 40')
    assert "Output [Text 1 Beam 0]" in output
    output = typed('enginesmith generate --model_dir artifacts/model --data_type bf16 --input_text "Name a river."')
    assert "Output [Text 0 Beam 0]" in output
    given = "--input_file artifacts/golden/tiny/inputId-BS2-BM1.npy"
    typed(f"enginesmith generate {given} --num_beams 2 --output_npy out.npy")
    assert len(np.load("out.npy")) == 2 * len(np.load("artifacts/golden/tiny/inputId-BS2-BM1.npy"))
    # The manual has a cache of 256, which is one more than the tiny model takes.
    talk = "--input_file conf/data/conversation.jsonl --only_n_first 4 --max_kv_cache_length 128"
    assert "tokens/s" in typed(f"enginesmith chat {talk}")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/reset\n/exit\n"))
    assert "tokens/s" in typed("enginesmith chat")


def test_the_manuals_commands_that_approve_and_ship(old_project, typed):
    assert APPROVED["openvino"] in typed("enginesmith verify --junit verify.xml")
    assert ElementTree.parse("verify.xml").find("testsuite").get("failures") == "0"
    assert f"Replaced {APPROVED['openvino']}" in typed("enginesmith approve")
    typed("enginesmith export ../deploy")
    assert "Passed" in typed("enginesmith verify --engine_dir ../deploy")
    assert json.loads((old_project.root / "../deploy/metrics/verdict.json").read_text())["passed"]
    typed("enginesmith init ../my-engines")
    assert (old_project.root / "../my-engines/dvc.yaml").is_file()


def test_the_manuals_commands_for_experiments(old_project, typed):
    pytest.importorskip("llama_cpp")
    output = typed("enginesmith sweep quantize=int8,int4_awq engine=openvino,llama_cpp --dry")
    assert "4 to run" in output
    old_project.dvc(*shlex.split("exp run -S engine=llama_cpp -S quantize=int4_awq"))
    check = approved_check(old_project)
    assert check["passed"] and APPROVED["llama_cpp"] in check["reason"]
    output = typed("enginesmith compare")
    assert re.search(r"passed .* int4_awq llama_cpp", output) and re.search(r"passed .* int4_awq openvino", output)


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_is_still_there(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"-[\w-]+", capsys.readouterr().out))


def test_upgrade_gives_todays_stages_and_presets_and_keeps_every_edit(old_project, typed):
    """The user has edited the config, a preset and dvc.yaml, and a real build follows."""
    project = old_project
    project.write("conf/config.yaml", project.read("conf/config.yaml") + "# ours\n")
    project.write("conf/quantize/int4.yaml", "format: int4\nhead: none\n")
    own_stage = "  notify: # ours\n    cmd: echo done\n    deps:\n      - artifacts/report\n"
    project.write("dvc.yaml", project.read("dvc.yaml") + own_stage)
    project.commit()
    settings = with_defaults(compose_params(Path("conf"), [])[0])
    goldens = project.hashes("golden")
    engine = project.hashes("engine")

    assert "+  calibrate:" in typed("enginesmith upgrade --dry-run")
    assert project.run("git", "status", "--porcelain").output == ""
    output = typed("enginesmith upgrade")
    assert "Kept conf/quantize/int4.yaml" in output and "Removes conf/quantize/int8.yaml" in output
    assert "up to date" in typed("enginesmith upgrade")

    assert "engine.paged_attention" in output  # the one value that today's presets change
    settings["engine"]["paged_attention"] = "auto"
    settings["engine"]["compute"] = "f32"  # a newer option, at what release 0.1 always did
    assert compose_params(Path("conf"), [])[0] == settings | {"version": 2}
    assert compose_params(Path("conf"), ["quantize=int4"])[0]["quantize"]["head"] == "none"
    assert "# ours" in project.read("conf/config.yaml") and own_stage in project.read("dvc.yaml")
    stages = yaml.safe_load(project.read("dvc.yaml"))["stages"]
    for name, definition in yaml.safe_load(dvc_yaml(launcher=False))["stages"].items():
        assert stages[name] == definition | {key: stages[name][key] for key in ("cmd", "deps")}
        assert definition["cmd"].endswith(stages[name]["cmd"])  # a new command would repeat the stage
        assert set(stages[name]["deps"]) == set(definition["deps"])

    result = project.repro()
    assert {"calibrate", "record", "notify"} <= result.ran and not {"download", "build"} & result.ran
    assert project.hashes("engine") == engine
    assert project.hashes("golden") == goldens and approved_check(project)["passed"]
    assert "intermediate" not in project.run("git", "status", "--porcelain").output


def test_after_an_upgrade_an_option_of_the_engine_can_be_set_in_the_config(old_project, typed):
    typed("enginesmith upgrade")
    old_project.configure({"engine.kv_cache_precision": "u8"})
    assert compose_params(Path("conf"), [])[0]["engine"]["kv_cache_precision"] == "u8"


def test_after_an_upgrade_an_edited_engine_preset_still_wins_over_the_config(old_project, typed):
    old_project.write(
        "conf/engine/openvino.yaml", old_project.read("conf/engine/openvino.yaml") + "max_batch_size: 7\n"
    )
    typed("enginesmith upgrade")
    assert compose_params(Path("conf"), [])[0]["engine"]["max_batch_size"] == 7


def test_without_an_upgrade_the_new_steps_leave_nothing_behind_and_keys_stay_apart(old_project):
    assert not (old_project.root / "artifacts/intermediate").exists()
    old_project.configure({"evaluate.size": 3})
    assert old_project.repro("quantize", "reference").ran == {"reference"}
