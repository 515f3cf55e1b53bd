"""Several targets in one project, under real DVC."""

import re
from pathlib import Path

import pytest
import yaml

from pipeline.cli.main import main
from pipeline.manifest import read_manifest

EDGE = "artifacts/targets/edge"


def test_targets_share_their_work_and_a_failed_verdict_comes_last(project, tmp_path, monkeypatch, capsys):
    project.enginesmith("target", "add", "edge", "engine.max_seq_len=200", "engine.threads=1")
    project.configure({"gate.max_total_kl": 1e-9})
    project.write("conf/target/edge.yaml", project.read("conf/target/edge.yaml") + "gate: {max_total_kl: auto}\n")
    failed = project.repro(ok=False)
    assert "The verdict is FAILED" in failed.output and {"report", "edge-report"} <= failed.ran
    stages = (part.partition("'") for part in failed.output.split("Running stage '"))
    shared = {name for name, _, said in stages if "The same as for the target default" in said}
    assert {f"edge-{name}" for name in ("download", "calibrate", "quantize", "record", "reference")} <= shared
    assert not {"edge-build", "edge-evaluate", "edge-report"} & shared
    for folder in ("model", "checkpoint"):
        assert list(project.hashes(folder).values()) == list(project.hashes(f"targets/edge/{folder}").values())
    assert read_manifest(project.root / EDGE / "engine").limits.max_seq_len == 200
    page = project.read("artifacts/targets/index.html")
    assert 'href="edge/report/index.html"' in page and "Why default failed" in page and "Why edge" not in page
    untracked = project.run("git", "status", "--porcelain", "--untracked-files=all").output
    assert f"{EDGE}/metrics/verdict.json" in untracked and f"{EDGE}/engine" not in untracked

    alone = project.repro("edge")
    assert alone.ran == {"edge"} and "edge: tiny, int8" in alone.output and f"{EDGE}/engine" in alone.output

    assert "The same as" not in project.repro("--force", "--single-item", "edge-download").output

    monkeypatch.chdir(project.root)
    assert main(["export", str(tmp_path / "failed")]) == 1
    assert main(["export", "--target", "edge", str(tmp_path / "edge")]) == 0
    assert read_manifest(tmp_path / "edge").options["threads"] == 1
    assert main(["approve", "--target", "edge"]) == 0 and Path("goldens/tiny/openvino-int8@edge").is_dir()
    assert main(["verify", "--target", "edge"]) == 0
    assert main(["generate", "--target", "edge", "--input_text", "a", "--max_output_len", "2"]) == 0
    assert main(["generate", "--target", "egde", "--input_text", "a"]) == 1
    assert "one of: default, edge" in capsys.readouterr().err
    project.write("conf/target/edge.yaml", project.read("conf/target/edge.yaml") + "golden.seed: 5\n")
    assert main(["export", "--target", "edge", str(tmp_path / "stale")]) == 1
    assert "the settings under `golden` have changed" in capsys.readouterr().err
    assert main(["target", "list"]) == 0
    default, edge = capsys.readouterr().out.splitlines()[1:]
    assert "failed" in default and "its settings have changed" in edge

    project.write("conf/target/edge.yaml", project.read("conf/target/edge.yaml").removesuffix("golden.seed: 5\n"))
    assert main(["target", "remove", "default"]) == 0
    project.commit()
    changed = project.dvc("exp", "run", "--name", "strict", "-S", "+targets.edge.gate.max_total_kl=1e-9")
    assert changed.ran == {"edge-report", "overview", "edge"} and "The verdict of edge is FAILED" in changed.output
    assert main(["compare", "--target", "edge", "strict"]) == 0
    assert re.search(r"strict +failed", capsys.readouterr().out)
    assert "Why edge failed" in project.read("artifacts/targets/index.html")
    refused = project.dvc("exp", "run", "-S", "+targets.edge.quantize=fp8", ok=False).output
    assert "does not take quantize=fp8" in refused and "overrides are taken back" in refused
    assert yaml.safe_load(project.read("params.yaml"))["targets"] == {"edge": {"gate": {"max_total_kl": 1e-9}}}


def test_a_target_that_this_machine_cannot_build_fails_alone_and_never_passes(project):
    project.enginesmith("target", "add", "far", "model.source=./models/elsewhere")
    assert "The target far cannot be built" in project.repro("gate").output
    refused = project.repro("far", ok=False).output
    assert "error: The target far cannot be built: The folder models/elsewhere does not exist" in refused
    with pytest.raises(FileNotFoundError):
        project.read("artifacts/targets/far/metrics/verdict.json")
