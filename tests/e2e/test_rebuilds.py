"""Exactly the affected stages run. Real DVC on a tiny model; unit/test_configure.py covers many more changes by key."""

import json

import numpy as np

from pipeline import machine
from pipeline.engines.opening import open_engine
from pipeline.engines.registry import ENGINES
from pipeline.files import folder_files
from pipeline.graph import CACHED
from pipeline.manifest import read_manifest
from tests.support import tiny

AFTER_BUILD = {"golden", "evaluate", "tasks", "benchmark", "report"}
EVERYTHING = set(CACHED)


def test_the_first_run_builds_everything_and_ends_with_a_summary(built_project):
    first = built_project.first_run
    assert first.ran == EVERYTHING
    assert all(word in first.output for word in ("answer", "KL", "tokens/s", "artifacts/engine", "verdict passed"))
    quality, speed = (built_project.json(f"artifacts/metrics/{name}.json") for name in ("quality", "speed"))
    assert 0 <= quality["engine"]["kl"] < quality["quantization"]["kl"]
    assert (
        quality["total"]["kl_low"] < quality["total"]["kl"] < quality["total"]["kl_high"] < quality["total"]["kl_p99"]
    )
    rates = ("decode_tokens_per_s", "prefill_tokens_per_s", "first_token_ms")
    assert all(speed[key] > 0 and speed["baseline"][key] > 0 for key in rates)
    for folder in ("golden/tiny", "reference/golden"):
        outputs = np.load(built_project.root / f"artifacts/{folder}/outputId-BS1-BM2.npy")
        assert outputs.dtype == np.int32 and outputs.shape[:2] == (1, 2)


def test_outputs_name_no_path_of_the_machine_and_take_their_size_once(built_project):
    for name in built_project.hashes("model", "checkpoint", "reference", "engine", "golden", "report", "specs"):
        assert str(built_project.root).encode() not in (built_project.root / name).read_bytes(), name
    assert (built_project.root / "artifacts/engine/openvino_model.bin").stat().st_nlink == 2


def test_an_unchanged_run_builds_nothing_and_imports_no_heavy_library(project):
    project.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    result = project.repro()
    assert result.ran == set()
    imported = {line.rpartition("|")[2].strip() for line in project.read("artifacts/logs/configure.log").splitlines()}
    assert "pipeline.planning.plan" in imported
    assert not imported & {"torch", "transformers", "openvino", "huggingface_hub", "hydra"}
    assert project.run("git", "status", "--porcelain").output == ""


def test_an_edit_reruns_what_it_affects_and_going_back_restores(project):
    prompts, before = project.read("conf/data/prompts.txt"), project.hashes("engine", "golden", "metrics")
    project.write("conf/data/prompts.txt", "Why north.\n")
    result = project.repro()
    assert result.ran == {"reference", "golden", "evaluate", "report"}
    assert "golden changed: prompts_sha256" in result.output

    project.configure({"engine.max_batch_size": 2})
    result = project.repro()
    assert result.ran == {"build", *AFTER_BUILD}
    assert "engine.max_batch_size (4 -> 2)" in result.output

    project.configure({"engine.max_batch_size": 4})
    project.write("conf/data/prompts.txt", prompts)
    assert project.repro().ran == set()
    assert project.hashes("engine", "golden", "metrics") == before


def test_a_new_threshold_reruns_the_report_and_fails_the_gate_but_not_an_experiment(project):
    project.configure({"gate.max_total_kl": 1e-9})
    result = project.repro(ok=False)
    assert result.ran == {"report"}
    assert "the quantization is to blame" in result.output
    assert "warning: The verdict is FAILED" in project.dvc("exp", "run").output


def test_new_weights_at_the_same_path_rebuild_all_but_the_adapters(project):
    tiny.make_model(project.root / "models/tiny", seed=1)
    result = project.repro()
    assert result.ran == EVERYTHING - {"adapters"}
    assert "model.files.model.safetensors" in result.output


def edit_code(project, *names, line="EDITED = True"):
    for name in names:
        project.write(f"pipeline/{name}", f"{project.read(f'pipeline/{name}')}{line}\n")


def test_edited_code_reruns_its_stage_and_two_builds_are_byte_identical(project):
    before = project.hashes("checkpoint", "engine", "reference", "golden")
    edit_code(project, "quantization/recipes.py", "engines/openvino/graph.py", "stages/reference.py")
    result = project.repro()
    assert result.ran == {"calibrate", "build", "reference"}
    assert "build changed: code.pipeline.engines.openvino.graph" in result.output
    assert project.hashes("checkpoint", "engine", "reference", "golden") == before


def test_comments_and_other_engines_rebuild_nothing_and_no_code_downloads_again(project):
    modules = [name for name in folder_files(project.root / "pipeline") if name.endswith(".py")]
    edit_code(project, *modules, line="# A comment.")
    others = tuple(f"engines/{name}/" for name in ENGINES if name != "openvino")
    edit_code(project, *(name for name in modules if name.startswith(others)))
    assert project.repro().ran == set()
    edit_code(project, *(name for name in modules if name != "__main__.py"))
    assert project.repro("tokenize").ran == {"tokenize"}


def test_end_tokens_templates_and_the_head_do_not_repeat_calibration(project):
    project.configure(quantize="int4_awq")
    assert "calibrate" in project.repro("quantize", "record").ran
    for name in ("models/tiny/config.json", "models/tiny/generation_config.json"):
        project.write(name, json.dumps(project.json(name) | {"eos_token_id": [2, 9]}))
    project.write("models/tiny/chat_template.jinja", tiny.CHAT_TEMPLATE.replace("assistant", "the engine"))
    assert project.repro("quantize", "record").ran == {"download", "tokenize", "quantize"}
    assert "the engine" in project.read("artifacts/checkpoint/tokenizer_config.json")
    assert project.json("artifacts/checkpoint/config.json")["eos_token_id"] == [2, 9]

    project.configure({"model.end_tokens": [7], "model.prompt_template": "vicuna", "quantize.head": "int4"})
    assert project.repro("quantize", "record").ran == {"tokenize", "quantize"}
    info = project.json("artifacts/checkpoint/checkpoint.json")
    assert (info["end_ids"], info["schemes"]["lm_head"]["weights"]) == ([2, 9, 7], "int4")


def test_the_threads_repeat_the_benchmark_and_not_the_build_and_reach_the_export(project, tmp_path):
    threads = 2 if project.json("artifacts/metrics/speed.json")["threads"] == 1 else 1
    project.configure({"engine.threads": threads})
    assert project.repro().ran == AFTER_BUILD - {"tasks"}  # of which there are none
    assert project.json("artifacts/metrics/speed.json")["threads"] == min(threads, machine.cores())
    with open_engine(project.root / "artifacts/engine") as runner:
        assert runner.threads == min(threads, machine.cores())
    project.enginesmith("export", tmp_path / "deploy")
    assert read_manifest(tmp_path / "deploy").options["threads"] == threads
    project.enginesmith("verify", "--engine_dir", tmp_path / "deploy")


def test_a_run_that_stopped_after_new_tokens_is_not_exported(project, tmp_path):
    project.configure({"evaluate.size": 3})
    project.repro("tokenize")
    assert "record is out of date" in project.enginesmith("export", tmp_path / "deploy", ok=False).output


def test_experiments_in_a_copy_a_queue_and_the_workspace(built_project, tmp_path):
    project = built_project.copy(tmp_path / "ascii path")  # DVC 3.67 cannot make a copy under any other
    tiny.make_model(project.root / "models/other", "gpt2")
    project.write("conf/model/other.yaml", "source: models/other\n")
    project.configure({"gate.min_total_top1": 0.1})  # a random model's top tokens are nearly tied
    project.commit()
    overrides = ["-S", "model=other", "-S", "quantize=int4_awq", "-S", "quantize.group_size=32"]
    assert project.dvc("exp", "run", "--temp", "--name", "awq", *overrides).ran == EVERYTHING - {"adapters"}
    assert project.json("artifacts/engine/manifest.json")["recipe"]["format"] == "int8"
    project.dvc("exp", "run", "--queue", "--name", "queued", *overrides, "-S", "gate.min_total_top1=0.01")
    project.dvc("exp", "run", "--run-all")
    shown = {
        experiment["name"]: experiment["revs"][0]["data"]
        for baseline in json.loads(project.dvc("exp", "show", "--json").output)
        for experiment in baseline["experiments"] or ()
    }
    for name in ("awq", "queued"):
        assert shown[name]["params"]["params.yaml"]["data"]["quantize"]["group_size"] == 32
        assert shown[name]["metrics"]["artifacts/metrics/quality.json"]["data"]["total"]["kl"] > 0.005

    project.dvc("exp", "apply", "awq")
    result = project.repro()
    assert result.ran == set()
    assert "Overrides in force: model=other quantize=int4_awq quantize.group_size=32" in result.output
    assert "rm artifacts/specs/overrides.json" in result.output
    assert (project.root / "artifacts/golden/other").is_dir()

    project.configure({"gate.min_total_top1": 0.02})
    assert project.repro().ran == {"report"}
    assert project.dvc("exp", "run", "-S", "gate.min_total_top1=0.03").ran == {"report"}
    assert project.json("artifacts/engine/manifest.json")["recipe"]["format"] == "int8"


def test_adapters_and_a_conversation_are_covered_and_a_new_adapter_keeps_the_calibration(project):
    tiny.make_adapter(project.root / "models/adapter", project.root / "models/tiny")
    project.write("conf/data/turns.jsonl", json.dumps({"turns": tiny.sentences(3)}))
    talk = {"source": "conf/data/turns.jsonl", "turns": 3, "cache": 32, "max_new_tokens": 8}
    project.configure({"lora.sources": ["models/adapter"], **{f"golden.conversation.{k}": v for k, v in talk.items()}})
    assert project.repro().ran == EVERYTHING - {"download", "calibrate", "quantize"}
    quality = project.json("artifacts/metrics/quality.json")
    adapted = quality["adapters"]["0"]
    assert adapted["engine"]["kl"] < adapted["total"]["kl"] < 0.01
    assert adapted["total"]["perplexity_original"] != quality["total"]["perplexity_original"]
    assert quality["conversation"]["evicted_tokens"] > 0 and quality["conversation"]["longest_cache"] <= 32
    base, lora = (np.load(project.root / f"artifacts/golden/tiny/{sub}outputId-BS2-BM1.npy") for sub in ("", "lora-0/"))
    assert not np.array_equal(base, lora)


def test_warnings_about_the_text_and_the_assistants_loss_reach_the_summary_of_a_cached_run(project):
    tiny.make_adapter(project.root / "models/adapter", project.root / "models/tiny")
    chats = (json.dumps({"prompt": "Why?", "completion": answer}) for answer in tiny.sentences(40))
    project.write("conf/data/chats.jsonl", "\n".join(chats))
    texts = dict.fromkeys(("quantize.calib.source", "evaluate.source"), "conf/data/chats.jsonl")
    project.configure(texts | {"lora.sources": ["models/adapter"], "gate.min_total_top1": None}, quantize="int4_awq")
    project.repro()
    cached = project.repro()
    assert cached.ran == set()
    quality = project.json("artifacts/metrics/quality.json")
    base, adapted = quality["assistant"], quality["adapters"]["0"]["assistant"]
    assert 0 < base["tokens"] == adapted["tokens"] < quality["tokens"] and base["kl"] != adapted["kl"]
    for shown in (cached.output, project.read("artifacts/report/index.html")):
        assert "fewer than half" in shown and "is also in the calibration text" in shown
        assert f"over the assistant's {base['tokens']} tokens" in shown

    project.configure({"evaluate.source": "conf/data/tiny-evaluation.txt"})
    assert project.repro("calibrate").ran == {"tokenize"}


def test_a_damaged_weight_fails_the_gate_and_is_blamed_on_the_engine(project):
    """The damage is done where a conversion bug would do it, before the manifest is written."""
    name = "pipeline/engines/openvino/constants.py"
    sound = "values = stored.values.numpy()"
    assert sound in project.read(name)
    project.write(name, project.read(name).replace(sound, f"{sound}.copy(); values[3] = 100"))
    before = project.json("artifacts/metrics/quality.json")
    assert "the engine is to blame" in project.repro(ok=False).output
    assert project.json("artifacts/metrics/verdict.json")["blame"] == ["engine"]
    assert project.json("artifacts/metrics/quality.json")["quantization"] == before["quantization"]
