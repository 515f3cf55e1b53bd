"""The settings and the stages of named targets."""

from pathlib import Path

import pytest
import yaml

from pipeline.cli.main import main
from pipeline.experiments.trials import plan_trials
from pipeline.graph import dvc_yaml
from pipeline.planning.pins import Pins
from pipeline.projects.upgrading import needed_changes


@pytest.fixture
def target(here, capsys):
    here.write("dvc.yaml", dvc_yaml())
    here.write(".dvc/stage", "")

    def run(*arguments, ok=True):
        assert (main(["target", *arguments]) == 0) == ok
        return "".join(capsys.readouterr())

    return run


def spec(here, name, stage):
    return here.json(f"artifacts/specs/targets/{name}/{stage}.json")


def test_a_target_is_the_project_with_its_own_changes_on_top(here, target):
    here.configure({"engine.kv_cache_precision": "u8", "vars": {"length": 200}})
    target("add", "edge", "engine=aoti", "quantize=int4", "quantize.group_size=32", "engine.max_seq_len=${vars.length}")
    here.run_configure()
    build = spec(here, "edge", "build")
    assert (build["engine"]["name"], build["limits"]["max_seq_len"]) == ("aoti", 200)
    assert spec(here, "edge", "quantize")["recipe"]["group_size"] == 32
    assert here.json("artifacts/specs/build.json")["engine"]["kv_cache_precision"] == "u8"

    here.experiment("quantize=none", "golden.seed=7", "engine.activation_group_size=32")
    assert spec(here, "edge", "quantize")["recipe"]["format"] == "int4"
    assert spec(here, "edge", "golden")["golden"]["seed"] == 7

    here.experiment()
    assert here.experiment("+targets.edge.quantize=int8") == set()
    assert spec(here, "edge", "quantize")["recipe"]["format"] == "int8"


def test_adding_and_removing_leave_dvc_yaml_as_it_was(here, target):
    own = "  notify: # ours\n    cmd: echo done\n"
    here.write("dvc.yaml", here.read("dvc.yaml") + own)
    before = yaml.safe_load(here.read("dvc.yaml"))
    target("add", "a")
    target("add", "b", "quantize=int4")
    stages = list(yaml.safe_load(here.read("dvc.yaml"))["stages"])
    assert stages[-5:] == ["overview", "gate", "a", "b", "notify"] and own in here.read("dvc.yaml")
    target("remove", "default")
    assert target("list", "--names").split() == ["a", "b"]
    assert Path("dvc.yaml") not in needed_changes()
    target("remove", "a")
    assert "the only target" in target("remove", "b", ok=False)
    target("add", "default")
    assert list(yaml.safe_load(here.read("dvc.yaml"))["stages"])[-4:] == ["overview", "gate", "b", "notify"]
    target("remove", "b")
    assert yaml.safe_load(here.read("dvc.yaml")) == before and not list(Path("conf/target").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build"], "the stage build, which is taken"),
        (["../up"], "cannot name a target"),
        (["on"], "cannot name a target"),
        (["quantize=int4"], "Give a name first"),
        (["a", "quantize=int4,int8"], "does not give one value"),
        (["a", "engine=openvin"], "nor is it a preset"),
        (["a", "quantize.groupsize=32"], "did you mean group_size"),
        (["a", "engine.gguf_type=Q4_0"], "engine.gguf_type is not a known key"),
        (["default", "quantize=int4"], "conf/config.yaml"),
    ],
)
def test_a_bad_target_is_refused_and_nothing_is_written(here, target, arguments, message):
    assert message in target("add", *arguments, ok=False)
    assert here.read("dvc.yaml") == dvc_yaml() and not Path("conf/target").exists()


def test_a_file_and_its_stages_must_both_be_there(here, target):
    here.write("conf/target/mine.yaml", "# ours\nquantize: int4\n")
    assert "enginesmith target add mine" in here.refusal()
    target("add", "mine")
    assert "exists" in target("add", "mine", "quantize=int8", ok=False)
    here.run_configure()
    assert here.read("conf/target/mine.yaml").startswith("# ours")
    Path("conf/target/mine.yaml").unlink()
    assert "enginesmith target remove mine" in here.refusal()


def test_one_recipe_makes_a_target_of_each_chatglm(here, target):
    target("add", "--recipe", "chatglm")
    assert target("list", "--names").split() == ["default", "chatglm-6b", "chatglm2-6b", "chatglm3-6b"]
    assert [line.split()[1].rpartition("/")[2] for line in target("list").splitlines()[2:]] == [
        "chatglm-6b",
        "chatglm2-6b",
        "chatglm3-6b",
    ]


def test_a_sweep_gives_each_engine_only_its_own_options(here, tmp_path):
    def trials(*arguments):
        options = {"baseline": "0", "prefix": None, "check_machine": False}
        found, skipped = plan_trials(arguments, Path("conf"), Pins({}, tmp_path), **options)
        return [trial.overrides for trial in found], [reason for _, reason in skipped]

    here.configure({"engine.activation_group_size": 32})
    assert trials("engine=openvino,aoti", "engine.kv_cache_precision=f32,u8", "engine.device=cpu") == (
        [
            ("engine=openvino", "engine.kv_cache_precision=f32"),
            ("engine=openvino", "engine.kv_cache_precision=u8"),
            ("engine=aoti", "engine.device=cpu"),
        ],
        [],
    )
    assert trials("engine=openvino,aoti", "engine.devise=cpu")[0] == []


def test_no_other_name_stands_for_the_unnamed_target(here, target):
    target("add", "a")
    assert "There is no target ''" in target("remove", "", ok=False)
    here.write("conf/target/default.yaml", "quantize: int4\n")
    assert "Rename it" in here.refusal()
