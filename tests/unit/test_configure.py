"""`configure` in this process: which keys a change reaches, which overrides last, and what is refused."""

import json
import os
import re
import shutil
import tomllib

import numpy as np
import pytest
import yaml

from pipeline import machine
from pipeline.cli.main import main
from pipeline.engines.base import ON_DEMAND
from pipeline.engines.registry import CHOICES, ENGINES, parse_options
from pipeline.graph import OVERVIEW_STAGE, STAGES, dvc_yaml
from pipeline.planning.code import Code
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.planning.presets import DEFAULTS, GROUPS, PACKAGED
from pipeline.settings import Config
from pipeline.stages import configure
from tests.support import tiny
from tests.support.project import ROOT

ENGINE_STAGES = {"build", "golden", "evaluate", "benchmark"}


def test_every_option_of_every_group_composes_to_a_valid_config():
    for group in GROUPS:
        for option in (PACKAGED / group).glob("*.yaml"):
            params = compose_params(ROOT / "conf", [f"{group}={option.stem}"])[0]
            params.pop("targets", None)
            assert parse_options(Config.parse(params).engine).name == params["engine"]["name"]
            assert group != "recipe" or params["recipe"] == option.stem
            files = (params["golden"]["prompts"], params["golden"]["conversation"]["source"])
            assert all((ROOT / name).exists() for name in files if name)


def test_the_shipped_params_are_what_conf_composes():
    assert (ROOT / "params.yaml").read_text() == dump_yaml(compose_params(ROOT / "conf", [])[0])


def test_the_shipped_dvc_yaml_is_the_table_of_stages():
    assert (ROOT / "dvc.yaml").read_text() == dvc_yaml(), "run `python -m pipeline.graph > dvc.yaml`"


def test_a_new_config_shows_every_setting_with_its_default():
    commented = (ROOT / "conf/config.yaml").read_text().partition("headings above it.\n")[2]
    assert yaml.safe_load(re.sub("(?m)^# ", "", commented)) == yaml.safe_load(DEFAULTS.read_text())


def test_a_model_named_in_the_config_is_used_or_refused(here, zoo):
    here.configure({"model.source": str(zoo.model("gpt2"))})
    assert "model=tiny replaces it" in here.refusal() and "model: null" in here.refusal()
    here.configure(model=None)
    here.run_configure()
    assert here.params["model"]["source"] == str(zoo.model("gpt2"))


def test_an_option_of_the_engine_can_be_set_in_the_config(here):
    here.configure({"engine.kv_cache_precision": "u8"})
    here.run_configure()
    assert here.json("artifacts/specs/build.json")["engine"]["kv_cache_precision"] == "u8"


def test_arithmetic_that_the_processor_lacks_is_never_passed_in_silence(here, monkeypatch):
    monkeypatch.setattr(machine, "cpu", lambda: "Old (x86_64 avx2)")
    here.configure({"engine.activation_group_size": 32})
    assert "no VNNI" in here.warnings()
    here.configure({"engine.activation_group_size": 32, "engine.compute": "bf16"})
    assert "engine.compute=f32" in here.refusal()
    monkeypatch.setattr(machine, "cpu", lambda: "New (x86_64 amx_bf16 avx2 avx_vnni)")
    assert "VNNI" not in here.warnings()


@pytest.mark.parametrize(("key", "value"), [("dtype", "float32"), ("kv_cache_precision", "f32")])
def test_bfloat16_arithmetic_is_refused_beside_a_setting_that_it_would_undo(here, monkeypatch, key, value):
    monkeypatch.setattr(machine, "cpu", lambda: "New (x86_64 avx2 avx512_bf16)")
    here.configure({"engine.compute": "bf16", f"engine.{key}": value})
    assert f"engine.{key}={value}" in here.refusal()


@pytest.mark.parametrize("key", ["max_total_kl", "min_total_top1", "max_engine_kl", "min_speedup"])
def test_a_limit_that_cannot_be_checked_is_an_error(here, key):
    here.configure({f"gate.{key}": 0.5, "reference.enabled": False})
    assert f"gate.{key}" in here.refusal()


def test_a_setting_reaches_only_the_keys_that_it_affects(here):
    for values, stages in (
        ({"engine.max_seq_len": 200}, {"build"}),
        ({"engine.dtype": "float32"}, {"build", "report"}),
        ({"quantize.group_size": 64}, set()),  # what `auto` had chosen
        ({"quantize.group_size": 32}, {"calibrate", "quantize", "report"}),  # approved goldens belong to a recipe
        ({"quantize.head": "none"}, {"quantize", "report"}),
        ({"model.end_tokens": [7]}, {"quantize", "reference", "evaluate"}),
        ({"engine.threads": 1}, {"golden", "evaluate", "benchmark", "report"}),
        ({"engine.paged_attention": False}, {"golden", "evaluate", "benchmark", "report"}),
        ({"golden.length_penalty": 2}, {"reference", "golden"}),
        ({"golden.conversation.cache": 99}, set()),  # there is no conversation
        ({"evaluate.size": 3}, {"tokenize"}),
        ({"benchmark.repeats": 2}, {"benchmark"}),
        ({"gate.max_engine_kl": 0.5}, {"report"}),
        ({"model.name": "other"}, {"golden", "report"}),
    ):
        here.configure(values)
        assert here.run_configure() == stages, values


def test_a_calibration_line_counts_only_where_there_is_calibration(here, caplog):
    here.write("conf/data/tiny-calibration.txt", "another line")
    assert here.run_configure() == {"tokenize"}
    assert "tokenize changed: calibration.sha256" in caplog.text
    here.configure(quantize="int8")
    here.run_configure()
    here.write("conf/data/tiny-calibration.txt", "a third line")
    assert here.run_configure() == set()


@pytest.mark.parametrize(
    ("library", "stages"),
    [("openvino", ENGINE_STAGES), ("nvidia-modelopt", {"calibrate"}), ("peft", set()), ("dvc", set())],
)
def test_a_library_version_reaches_the_stages_that_use_it(here, monkeypatch, caplog, library, stages):
    real = machine.version
    monkeypatch.setattr(machine, "version", lambda name: "99.0" if name == library else real(name))
    assert here.run_configure() == stages
    assert not stages or f"libraries.{library} ({real(library)} -> 99.0)" in caplog.text


def test_local_weights_count_by_content_and_are_not_read_again(here, monkeypatch):
    weights = here.root / "models/tiny/model.safetensors"
    stat = weights.stat()
    weights.touch()
    assert here.run_configure() == set()
    with monkeypatch.context() as patch:
        patch.setattr(
            "pipeline.planning.pins.sha256", lambda path: pytest.fail("read") if path.suffix == ".safetensors" else ""
        )
        configure.run()
    configure.run()
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert here.run_configure() == {"download", "evaluate"}


def test_a_stage_is_keyed_on_the_code_that_it_imports_and_no_more(tmp_path):
    code = Code(tmp_path, ON_DEMAND)
    golden = code.digests("pipeline.stages.golden", engine="openvino", calls=["open"])
    assert {"pipeline.runtime.decoding", "pipeline.engines.openvino.runner"} <= set(golden)
    assert not [name for name in golden if any(word in name for word in ("graph", "quantization", "aoti", "planning"))]
    assert "pipeline.quantization.calibration" in code.digests("pipeline.stages.calibrate")  # imported in a function
    assert "pipeline.engines.tensorrt_llm.worker" in code.digests(engine="tensorrt_llm", calls=["open"])  # a script


@pytest.mark.parametrize("name", ENGINES)
def test_a_limit_a_refusal_or_a_new_engine_is_in_no_key_of_a_build(tmp_path, name):
    modules = Code(tmp_path, ON_DEMAND).digests(
        "pipeline.stages.build", engine=name, calls=["calibrate", "build", "open"]
    )
    assert f"pipeline.engines.{name}.build" in modules
    assert not [module for module in modules if module.endswith((".tolerances", ".refusals", ".registry"))]


def test_a_familys_own_tokenizer_is_in_the_keys_of_that_family_alone(here, zoo):
    reader = "pipeline.text.families.chatglm"
    assert reader not in here.json("artifacts/specs/tokenize.json")["code"]
    here.experiment(f"model.source={zoo.model('chatglm')}")
    assert reader in here.json("artifacts/specs/tokenize.json")["code"]


def test_the_import_rules_name_every_stage_and_engine():
    rules = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    named = {module for rule in rules for module in rule.get("modules", ())}
    stages = {f"pipeline.stages.{name}" for name in (*STAGES, OVERVIEW_STAGE.name)}
    assert named == stages | {f"pipeline.engines.{name}" for name in CHOICES}


def test_a_four_bit_head_of_an_odd_vocabulary_is_refused(here):
    tiny.make_model(here.root / "models/tiny", vocab_size=385)
    here.configure({"quantize.head": "int4"})
    assert "quantize.head=int8" in here.refusal()


def test_overrides_outlast_other_edits_and_end_with_an_edit_of_their_own(here, caplog):
    here.experiment("quantize=int4", "quantize.group_size=32", "golden.seed=5")
    here.configure({"golden.max_new_tokens": 5})
    assert here.run_configure() == {"reference", "golden"}
    assert "Overrides in force: quantize=int4 quantize.group_size=32 golden.seed=5" in caplog.text

    here.configure({"golden.seed": 7})
    here.run_configure()
    assert "The override golden.seed=5 is dropped" in caplog.text
    assert (here.params["golden"]["seed"], here.params["quantize"]["format"]) == (7, "int4")

    here.write("conf/quantize/int4.yaml", "format: int4\nhead: none\n")
    here.run_configure()
    assert here.params["quantize"]["head"] == "none"

    here.configure(quantize="int8")
    here.run_configure()
    assert (here.params["quantize"]["format"], here.params["quantize"]["group_size"]) == ("int8", 32)

    (here.root / "artifacts/specs/overrides.json").unlink()
    here.run_configure()
    assert here.params["quantize"]["group_size"] == "auto"


def test_an_experiments_copy_may_lack_an_untracked_preset(here, tmp_path, monkeypatch):
    shutil.copytree("conf", tmp_path / "home/conf")
    (here.root / "conf/model/tiny.yaml").unlink()
    monkeypatch.setenv("DVC_ROOT", str(tmp_path / "home"))
    monkeypatch.setenv("DVC_EXP_NAME", "trial")
    assert here.run_configure() == set()


def test_a_recipe_is_recognised_as_one_override(here, caplog):
    here.write("conf/recipe/mine.yaml", "# @package _global_\ndefaults:\n  - override /quantize: none\nrecipe: mine\n")
    here.experiment("recipe=mine")
    assert "Overrides in force: recipe=mine\n" in caplog.text


def test_an_edit_of_params_is_an_override_and_reverting_it_clears_that(here, caplog):
    original = here.read("params.yaml")
    here.write("params.yaml", original.replace("seed: 0", "seed: 9"))
    assert here.run_configure() == {"reference", "golden"}
    assert "Overrides in force: golden.seed=9" in caplog.text
    here.write("params.yaml", original)
    here.run_configure()
    assert here.json("artifacts/specs/overrides.json")["overrides"] == []


def test_a_source_without_a_preset_names_itself(here, zoo):
    shutil.copytree(zoo.model("gpt2"), here.root / "my finetuné")
    here.experiment("model.source='my finetuné'")
    assert here.json("artifacts/specs/golden.json")["name"] == "my finetuné"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"quantize.groupsize": 32}, ["conf/config.yaml, line", "quantize.groupsize", "did you mean group_size"]),
        ({"engine.plugins": 1}, ["engine.plugins is not a known key"]),
        ({"engine.max_batch_size": "four"}, ["engine.max_batch_size is 'four'", "integer"]),
        ({"golden.chat_template": "maybe"}, ["golden.chat_template", "boolean or 'auto'"]),
        ({"golden.cases": [[1, 0]]}, ["golden.cases", "greater than 0"]),
        ({"quantize.group_size": 128}, ["64, 128 columns", "These fit: 64, 32"]),
        ({"quantize.kv_cache": "fp8"}, ["quantize.kv_cache=fp8", "engine=aoti"]),
        ({"engine.max_seq_len": 999}, ["engine.max_seq_len=999", "256"]),
        ({"golden.cases": [[1, 9]]}, ["golden.cases is 9", "engine.max_beam_width"]),
        ({"golden.prompts": "nowhere.txt"}, ["nowhere.txt does not exist"]),
        ({"model.prompt_template": "alpaca"}, ["'alpaca' is unknown", "vicuna"]),
        ({"lora.sources": ["models/tiny"]}, ["no adapter_config.json"]),
    ],
)
def test_a_bad_setting_is_refused_by_name(here, values, words):
    here.configure(values)
    message = here.refusal()
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"source: models/tiny\nrevision: 1234e56\n", ["tiny.yaml, line 2", "quotes"]),
        (b"source: models/tiny\nrevision: 0123456\n", ["tiny.yaml, line 2", "quotes"]),
        (b"source: models/tiny\nprompt_template: '${x} {input_text}'\n", ["tiny.yaml, line 2", "\\${x}"]),
        (b"source: models/tiny\n\tname: a\n", ["tiny.yaml, line 2"]),
        (b"source: models/tiny\nsource: b\n", ["tiny.yaml, line 2", "duplicate"]),
        ("source: models/tiny\n".encode("utf-16"), ["tiny.yaml, line 1", "UTF-8"]),
        (b"source: maker/model\ntrust_remote_code: true\n", ["model.revision is `main`"]),
    ],
)
def test_a_bad_config_file_is_named_with_its_line(here, content, words):
    (here.root / "conf/model/tiny.yaml").write_bytes(content)
    message = here.refusal()
    assert all(word in message for word in words), message


def test_a_config_from_windows_and_an_escaped_dollar_are_read_right(here):
    (here.root / "conf/model/tiny.yaml").write_bytes(b"\xef\xbb\xbfsource: models/tiny\r\n\r\n")
    assert here.run_configure() == set()
    here.write("conf/model/tiny.yaml", "source: models/tiny\nprompt_template: '\\${x} $(id) {input_text}'\n")
    here.run_configure()
    here.configure({"golden.seed": 1})
    here.run_configure()
    assert here.json("artifacts/specs/quantize.json")["tokenizer"]["prompt_template"] == "${x} $(id) {input_text}"


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"model_type": "gemma"}, "engine=aoti"),
        ({"quantization": {"bits": 4}}, "quantized already"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused_by_its_field(here, changes, word):
    here.write("models/tiny/config.json", json.dumps(here.json("models/tiny/config.json") | changes))
    assert word in here.refusal()


def test_a_width_that_no_group_divides_is_refused(here):
    tiny.make_model(here.root / "models/tiny", intermediate_size=80)
    assert "No group size fits" in here.refusal()


def test_a_lengths_file_beside_the_prompts_is_in_the_keys(here):
    np.save("inputId-a.npy", [[5, 6, 7]])
    here.configure({"golden.prompts": "inputId-a.npy"})
    here.run_configure()
    np.save("inputLength-a.npy", [2])
    assert here.run_configure() == {"reference", "golden"}


def test_the_verdict_is_told_of_a_limit_that_an_override_switched_off(here):
    here.configure({"gate.min_speedup": 2, "gate.require_approved": True})
    here.run_configure()
    here.experiment("gate.min_speedup=null", "gate.require_approved=false")
    named = [warning.partition(": ")[2] for warning in here.json("artifacts/specs/report.json")["warnings"]]
    assert sorted(named) == ["gate.min_speedup=null", "gate.require_approved=false"]


def test_a_16_bit_simulation_is_allowed_its_own_rounding(here):
    here.experiment("engine.dtype=float32", "reference.dtype=bfloat16")
    assert here.json("artifacts/specs/report.json")["thresholds"]["max_engine_kl"] == pytest.approx(0.0101)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 9)
)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model/tiny", "source: ${hydra:runtime.cwd}/models/tiny\n", "${hydra:...}, which is not available"),
        ("model/tiny", "source: models/tiny\n" + BOMB, "its aliases stand for more than"),
        ("model/tiny", "source: models/tiny\n" + "#" * (2 << 20), "the limit for such a file is 1 MB"),
        ("recipe/none", "---\n# @package _global_\nrecipe: none\n", "Remove the `---` line"),
    ],
    ids=["resolver", "aliases", "size", "header"],
)
def test_a_hydra_habit_that_cannot_work_is_named(here, name, content, words):
    here.write(f"conf/{name}.yaml", content)
    assert words in here.refusal()


def test_a_value_of_ones_own_can_be_interpolated_and_the_clock_gets_a_warning(here, caplog):
    here.configure({"vars.seed": 5, "vars.day": "${now:%Y}", "golden.seed": "${vars.seed}"})
    here.run_configure()
    assert here.params["golden"]["seed"] == 5
    assert "${now:...} keeps its value" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["quantize=int4", "+vars.a=b c"], "dvc exp run -S quantize=int4 -S '+vars.a=b c'"),
        (["-m", "quantize=int4,int8"], "enginesmith sweep quantize=int4,int8"),
        (["--cfg", "job"], "params.yaml"),
    ],
)
def test_hydras_command_line_gets_one_line_that_says_what_works(capsys, arguments, advice):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert advice in line
