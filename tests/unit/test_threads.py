"""Engines keep to a container's CPU quota and to OMP_NUM_THREADS."""

import os

import pytest

from pipeline import containers, machine
from pipeline.engines.opening import open_engine

V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(containers, "_GROUPS", tmp_path)
    monkeypatch.setattr(containers, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("OMP_NUM_THREADS")
    return enter


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/0a1b", V1 | {"cpu/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_the_tightest_quota_counts(contain, membership, files, limit):
    contain(membership, files)
    assert (machine.thread_limit(), machine.cores()) == (limit, limit or 64)


@pytest.mark.parametrize("name", ["openvino", "llama_cpp"])
def test_the_setting_wins_over_the_variable_and_that_over_the_quota(zoo, contain, monkeypatch, name):
    def threads(**options):
        with open_engine(folder, **options) as runner:
            return runner.threads

    folder = zoo.build(name, zoo.model())[0]
    contain("0::/", {"cpu.max": "100000 100000"})
    assert threads() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert (threads(), threads(threads=1)) == (2, 1)
