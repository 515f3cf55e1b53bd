import json
import re
import shutil
from pathlib import Path

import pytest

from pipeline import containers, memory, specs
from pipeline.quantization.progress import Progress
from pipeline.stages import adapters, calibrate, download, tokenize
from pipeline.workspace import UNNAMED

SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}


@pytest.fixture
def large(here, monkeypatch):
    """By its config the model has 6 billion weights. The machine has 16 GB of memory and a large disk."""
    monkeypatch.setattr("pipeline.planning.intake.check_tensors", lambda *_: None)
    monkeypatch.setattr(memory, "memory_quota", lambda: 16e9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 64e9}))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Disk", (), {"free": 1e12}))
    here.write("models/tiny/config.json", json.dumps(here.json("models/tiny/config.json") | SEVEN_B))
    return here


def test_the_limit_is_in_no_key(here):
    assert here.experiment("resources.max_memory_gb=2.5") == set()
    assert here.json("artifacts/specs/resources.json") == {"max_memory_gb": 2.5}


def test_a_baseline_that_does_not_fit_is_left_out_and_that_is_in_the_key(large, caplog):
    large.run_configure()
    assert "calibrate" in caplog.text and "needs about so many GB" in caplog.text
    spec = large.json("artifacts/specs/benchmark.json")
    assert spec["baseline"] is None and spec["baseline_too_large"]
    assert large.experiment("resources.max_memory_gb=40") == {"benchmark"}
    assert large.json("artifacts/specs/benchmark.json")["baseline"]


def test_the_estimate_of_a_reference_that_can_keep_no_layer_is_within_30_percent(large, caplog):
    measured = 2.83  # GB, by benchmarks/memory.py at this shape and limit
    shape = {"vocab_size": 32000, "num_key_value_heads": 32, "head_dim": 128}
    large.write("models/tiny/config.json", json.dumps(large.json("models/tiny/config.json") | shape))
    large.configure({"resources.max_memory_gb": 5.1})
    large.run_configure()
    assert float(re.search(r"  reference +([\d.]+)", caplog.text)[1]) == pytest.approx(measured, rel=0.3)


def test_a_limit_on_the_speedup_is_never_passed_over(large):
    large.configure({"gate.min_speedup": 2})
    assert "does not fit in memory beside the engine" in large.refusal()


@pytest.mark.parametrize(
    ("settings", "machine", "words"),
    [
        ({"resources.max_memory_gb": 1}, 16e9, ("stage calibrate", "Raise resources.max_memory_gb")),
        ({}, 2e9, ("stage calibrate", "max_memory_gb=auto allows 1.7")),
        ({"quantize.format": "none"}, 8e9, ("stage build", "this machine has 8.0", "engine.max_seq_len")),
    ],
)
def test_what_cannot_fit_is_refused_each_time_with_the_key_to_change(large, monkeypatch, settings, machine, words):
    monkeypatch.setattr(memory, "memory_quota", lambda: machine)
    large.configure(settings, quantize=settings.get("quantize.format", "int4_awq"))
    before = large.read("artifacts/specs/calibrate.json")
    for _ in range(2):
        refusal = large.refusal()
        assert all(word in refusal for word in words), refusal
    assert large.read("artifacts/specs/calibrate.json") == before


def test_a_full_disk_is_refused(large, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Disk", (), {"free": 5e9}))
    assert "GB of disk, and 5.0 GB is free" in large.refusal()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "3000"}, 3000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "2000", "memory/memory.limit_in_bytes": "9000"}, 2000),
        ("0::/", {}, None),
    ],
)
def test_the_tightest_limit_of_the_container_counts(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(containers, "_GROUPS", tmp_path)
    monkeypatch.setattr(containers, "_MEMBERSHIP", tmp_path / "cgroup")
    assert containers.memory_quota() == expected


def test_a_calibration_goes_on_only_from_layers_of_the_same_inputs(here, monkeypatch, caplog):
    def run(text, stop=False):
        here.write("conf/data/tiny-calibration.txt", text * 200)
        here.run_configure()
        caplog.clear()
        with monkeypatch.context() as patch:
            if stop:
                patch.setattr(Progress, "blocks", lambda _: 1 / 0)
            for stage, spec in ((tokenize, specs.TokenizeSpec), (calibrate, specs.CalibrateSpec)):
                stage.run(spec.read(stage.__name__.rpartition(".")[2]), UNNAMED)
        return "Going on after the 2 of 2 layers" in caplog.text

    here.write("conf/data/tiny-evaluation.txt", "a quiet stone " * 200)
    download.run(specs.DownloadSpec.read("download"), UNNAMED)
    adapters.run(specs.AdaptersSpec.read("adapters"), UNNAMED)
    for text, goes_on in (("the river ", True), ("cold north ", False)):
        with pytest.raises(ZeroDivisionError):
            run("the river ", stop=True)
        assert run(text) == goes_on
        assert not list(Path("artifacts/.work").glob("layers-*"))
