"""Nothing is cached under a key that it does not belong to, and no source is left for DVC to delete."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.cli.main import main
from pipeline.errors import EnginesmithError
from pipeline.files import folder_files
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.stages import configure
from pipeline.stages.guards import guarded
from pipeline.stages.rollback import provisional
from tests.support import tiny
from tests.support.project import ROOT, SMALL, Project

READERS = [
    ("conf/data/prompts.txt", "golden"),
    ("conf/data/prompts.txt", "reference"),
    ("conf/data/tiny-evaluation.txt", "tokenize"),
    ("conf/data/tiny-calibration.txt", "tokenize"),
    ("conf/data/conversation.jsonl", "golden"),
    ("models/tiny/model.safetensors", "download"),
    ("models/adapter/adapter_config.json", "adapters"),
]


@pytest.fixture(scope="module")
def adapter(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards") / "adapter"
    tiny.make_adapter(folder, zoo.model())
    return folder


@pytest.fixture
def here(zoo, adapter, tmp_path, monkeypatch):
    """A project with every kind of input, configured in this process and not built."""
    root = tmp_path / "project"
    shutil.copytree(ROOT / "conf", root / "conf")
    shutil.copytree(zoo.model(), root / "models/tiny")
    shutil.copytree(adapter, root / "models/adapter")
    monkeypatch.chdir(root)
    project = Project(root)
    project.write("conf/model/tiny.yaml", "source: models/tiny\n")
    for name in ("calibration", "evaluation"):
        project.write(f"conf/data/tiny-{name}.txt", name)
    talk = {"golden.conversation.source": "conf/data/conversation.jsonl", "golden.conversation.cache": 64}
    project.configure(SMALL | talk | {"lora.sources": ["models/adapter"]}, model="tiny", quantize="int4_awq")
    configure.run()
    return project


def refusal(stage, during=lambda: None):
    with pytest.raises(EnginesmithError) as caught, guarded(stage):
        during()
    return str(caught.value)


def passes(stage):
    with guarded(stage):
        return True


def overwrite_in_place(path):
    """As root can with a read-only link into the cache. The size, the mode and the mtime stay."""
    stat = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as stream:
        stream.seek(stat.st_size // 2)
        byte = stream.read(1)[0]
        stream.seek(-1, os.SEEK_CUR)
        stream.write(bytes([byte ^ 1]))
    path.chmod(stat.st_mode)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_an_edited_input_stops_the_stage_that_reads_it_and_the_gate(here):
    for name, stage in READERS:
        path = Path(name)
        sound = path.read_bytes()
        assert name in refusal(stage, lambda path=path: overwrite_in_place(path))
        assert name in refusal(stage) and name in refusal("gate")
        assert passes("benchmark")
        path.unlink()
        assert f"{name} is gone" in refusal(stage)
        path.write_bytes(sound)
        assert passes(stage) and passes("gate")


def test_an_edit_that_is_undone_while_the_stage_runs_stops_it_and_its_output_goes(here):
    def edit_and_undo():
        here.write("artifacts/golden/tiny/golden.json", "{}")
        overwrite_in_place(Path("conf/data/prompts.txt"))
        overwrite_in_place(Path("conf/data/prompts.txt"))

    assert "prompts.txt was written to while `golden` ran" in refusal("golden", edit_and_undo)
    assert not Path("artifacts/golden").exists()


def test_a_link_that_is_pointed_away_and_back_stops_the_stage(here):
    def point_away_and_back():
        for target in ("elsewhere", "tiny"):
            Path("models/next").symlink_to(target)
            Path("models/next").replace("models/latest")

    Path("models/latest").symlink_to("tiny")
    here.write("conf/model/tiny.yaml", "source: models/latest\n")
    configure.run()
    assert "was written to while `download` ran" in refusal("download", point_away_and_back)


def test_a_file_that_joins_an_input_counts_as_an_edit(here):
    np.save("inputId-a.npy", [[5, 6, 7]])
    here.configure({"golden.prompts": "inputId-a.npy"})
    configure.run()
    approved = here.json("artifacts/specs/report.json")["approved_folder"]
    for name, stage in (
        ("inputLength-a.npy", "golden"),
        (f"{approved}/outputId-BS1-BM1.npy", "report"),
        ("models/tiny/added_tokens.json", "download"),
    ):
        assert f"{name} is new" in refusal(stage, lambda name=name: here.write(name, "{}"))
        Path(name).unlink()
    here.write("models/tiny/notes.txt", "No stage reads this.")
    assert passes("download") and passes("gate")


def test_a_changed_setting_stops_the_run_and_a_comment_does_not(here):
    here.write("conf/config.yaml", here.read("conf/config.yaml") + "# a note\n")
    assert passes("gate")
    here.configure({"gate.max_total_kl": 1e-9})
    assert "under `gate` have changed" in refusal("gate")


def test_a_prompt_and_code_saved_during_a_real_run_are_not_cached(project):
    """The launcher stands in for the user, and edits the file just before `golden` starts."""
    prompts = project.read("conf/data/prompts.txt")
    project.configure({"golden.max_new_tokens": 3})
    launcher = project.read(".venv/bin/python")
    for name in ("conf/data/prompts.txt", "pipeline/goldens/arrays.py"):
        sound = project.read(name)
        project.write(".venv/bin/python", launcher.replace("\n", f'\n[ "$4" = golden ] && echo B=1 >> {name}\n', 1))
        assert f"{name} has changed" in project.repro("golden", ok=False).output
        project.write(name, sound)
    project.write(".venv/bin/python", launcher)
    assert project.repro("golden").ran == {"golden"}
    used = {text for case in project.json("artifacts/golden/tiny/golden.json")["cases"] for text in case["prompts"]}
    assert used <= set(prompts.splitlines())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lora.sources", ["artifacts/adapters/mine"]),
        ("golden.prompts", "conf/../artifacts/golden/prompts.txt"),
        ("golden.conversation.source", "artifacts/report/turns.jsonl"),
        ("quantize.calib.source", "artifacts/.work/text.txt"),
        ("evaluate.source", "artifacts/metrics/quality.json"),
        ("evaluate.source", "into/text.txt"),
        ("evaluate.source", "artifacts/engine/out/data/tiny-evaluation.txt"),
    ],
)
def test_a_source_in_or_behind_an_output_is_refused(here, key, value):
    Path("artifacts/engine").mkdir()
    Path("into").symlink_to("artifacts/engine")
    Path("artifacts/engine/out").symlink_to("../../conf")
    here.configure({key: value})
    with pytest.raises(EnginesmithError, match=f"{key} is .* DVC deletes"):
        configure.run()


def test_links_between_sources_and_outputs_are_refused_either_way(here):
    def refused():
        with pytest.raises(EnginesmithError, match="DVC deletes") as caught:
            configure.run()
        return str(caught.value)

    Path("artifacts/model").symlink_to("../models/tiny")
    assert "model.source" in refused()
    Path("artifacts/model").unlink()

    Path("artifacts/golden").mkdir()
    Path("goldens").symlink_to("artifacts/golden")
    assert "goldens/tiny" in refused()
    Path("goldens").unlink()

    Path("models/tiny/model.safetensors").rename("artifacts/golden/weights")
    Path("models/tiny/model.safetensors").symlink_to("../../artifacts/golden/weights")
    assert "model.safetensors is inside artifacts/golden" in refused()


def test_dvc_repro_leaves_a_source_in_an_output_alone(project):
    project.write("artifacts/adapters/mine/adapter_config.json", "{}")
    project.configure({"lora.sources": ["artifacts/adapters/mine"]})
    assert "Move the source out of artifacts/" in project.repro(ok=False).output
    assert project.read("artifacts/adapters/mine/adapter_config.json") == "{}"


def test_an_edit_behind_a_link_in_conf_is_seen(here, tmp_path):
    shared = shutil.move("conf/model", tmp_path / "shared")
    Path("conf/model").symlink_to(shared)
    Path("conf/model/loop").symlink_to(here.root / "conf")
    configure.run()
    here.write("conf/model/tiny.yaml", "source: models/tiny\nname: renamed\n")
    configure.run()
    assert here.json("artifacts/specs/golden.json")["name"] == "renamed"


def test_damage_through_a_hard_link_is_mended_by_dvc_repro(built_project, tmp_path, monkeypatch, capsys):
    project = Project(tmp_path / "linked")
    built_project.run("cp", "--archive", ".", project.root)  # which keeps the links into the cache
    monkeypatch.chdir(project.root)
    project.repro()
    sound = project.hashes("model", "engine", "golden", "report", "metrics")
    weights = project.root / "artifacts/engine/openvino_model.bin"
    assert weights.stat().st_nlink == 2
    for name in ("model/config.json", "golden/tiny/golden.json", "metrics/verdict.json", "specs/golden.json"):
        overwrite_in_place(project.root / "artifacts" / name)
    overwrite_in_place(weights)
    assert main(["generate"]) == 1 and "run `dvc repro`" in capsys.readouterr().err
    result = project.repro()
    assert result.ran >= {"download", "build"} and "artifacts/engine was damaged" in result.output
    assert project.hashes("model", "engine", "golden", "report", "metrics") == sound

    # With the folder gone, the damage shows only once DVC has restored it.
    overwrite_in_place(project.root / "artifacts/report/index.html")
    shutil.rmtree(project.root / "artifacts/report")
    assert "artifacts/report is damaged" in project.repro(ok=False).output
    assert project.repro().ran == {"report"}
    assert project.hashes("model", "engine", "golden", "report", "metrics") == sound


def test_an_experiment_that_is_refused_early_or_late_leaves_no_trace(project):
    output = project.dvc("exp", "run", "-S", "quantize=fp8", "-S", "gate.max_total_kl=null", ok=False).output
    assert "its overrides are taken back" in output
    assert project.run("git", "diff", "HEAD", "--name-only").output == ""
    assert "taken back" in project.dvc("exp", "run", "-S", "evaluate.size=9999", ok=False).output  # too little text
    result = project.repro()
    assert result.ran == set() and "Overrides" not in result.output
    assert project.run("git", "status", "--porcelain").output == ""


def test_an_experiment_that_is_turned_away_harms_neither_the_run_nor_the_settings(project):
    with (project.root / "artifacts/.work/lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        first = project.start(sys.executable, "-m", "dvc", "repro")
        assert any("Waiting for a stage" in line for line in iter(first.stdout.readline, ""))
        assert "busy" in project.dvc("exp", "run", "-S", "gate.max_engine_kl=null", ok=False).output
    output = first.communicate()[0]
    assert "never started" in output and "verdict passed" in output
    assert project.run("git", "diff", "HEAD", "--name-only").output == ""


@pytest.mark.parametrize("ending", ["failed", "killed", "killed twice", "recorded", "finished"])
def test_overrides_last_only_if_their_experiment_came_to_its_end(here, monkeypatch, ending):
    def stage(name, action=lambda: None):
        with provisional(name):
            action()

    def start_experiment(*overrides):
        here.write("params.yaml", dump_yaml(compose_params(Path("conf"), list(overrides))[0]))
        monkeypatch.setenv("DVC_EXP_NAME", "trial")
        stage("configure", configure.run)

    here.run("git", "init", "--quiet")
    here.commit()
    start_experiment("golden.seed=5")
    stage("gate")
    before = {name: path.read_bytes() for name, path in folder_files(Path("artifacts/specs")).items()}
    for seed in (6, 7) if ending == "killed twice" else (7,):
        start_experiment(f"golden.seed={seed}")
    if ending == "failed":
        with pytest.raises(ZeroDivisionError):
            stage("build", lambda: 1 / 0)
    elif ending == "recorded":
        here.run("git", "update-ref", "refs/exps/ab/cdef/trial", "HEAD")
    elif ending == "finished":
        stage("gate")
    monkeypatch.delenv("DVC_EXP_NAME")
    stage("configure", configure.run)
    lasts = ending in ("recorded", "finished")
    assert here.json("artifacts/specs/golden.json")["golden"]["seed"] == (7 if lasts else 5)
    assert lasts or before == {name: path.read_bytes() for name, path in folder_files(Path("artifacts/specs")).items()}
