"""Kills, a full disk and two builds at once: afterwards one `dvc repro` gives what a clean run gives."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest

from pipeline.graph import STAGES

PRODUCTS = ("checkpoint", "engine", "golden")
PAUSE = """
import os, pathlib, sys, time

def pause(*_):
    pathlib.Path("paused").write_text(str(os.getpid()))
    time.sleep(300)

if os.environ.get("PAUSE_IN") == sys.argv[-1]:
    import numpy

    pathlib.Path.rename = pathlib.Path.replace = pause
    if sys.argv[-1] == "tokenize":
        numpy.save = pause
"""


def forget_the_build(project):
    for name in (
        ".dvc/cache",
        *(f"artifacts/{name}" for name in ("specs", "metrics", "plots", "model", "intermediate", *PRODUCTS)),
    ):
        shutil.rmtree(project.root / name)
    (project.root / "dvc.lock").unlink()


def start_repro(project):
    return project.start(sys.executable, "-m", "dvc", "repro", start_new_session=True)


def test_killing_each_stage_leaves_nothing_partial_and_the_next_run_recovers(project):
    """Each stage stops just before it puts its first output in place, and is killed there along with DVC."""
    clean = project.hashes(*PRODUCTS)
    forget_the_build(project)
    project.write("pipeline/__main__.py", PAUSE + project.read("pipeline/__main__.py"))
    os.mkfifo(project.root / "paused")
    for stage in list(STAGES)[:-1]:
        project.environment["PAUSE_IN"] = stage
        process = start_repro(project)
        stage_id = int(project.run("timeout", "300", "cat", "paused").output)
        os.kill(stage_id, signal.SIGKILL)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        product = {"quantize": "checkpoint", "build": "engine", "golden": "golden", "download": "model"}.get(stage)
        assert not product or not (project.root / "artifacts" / product).exists()
    del project.environment["PAUSE_IN"]
    assert project.repro().ran == {"report"}
    assert project.hashes(*PRODUCTS) == clean


def test_a_second_build_is_turned_away_and_an_orphaned_stage_is_waited_for(project):
    with (project.root / "artifacts/.work/lock").open("w") as orphan:
        fcntl.flock(orphan, fcntl.LOCK_EX)
        first = start_repro(project)
        assert any("Waiting for a stage" in line for line in iter(first.stdout.readline, ""))
        assert "busy" in project.repro(ok=False).output
    assert "verdict passed" in first.communicate()[0]


def test_after_a_failed_build_the_last_good_engine_comes_back(project):
    good, name = project.hashes("engine"), "pipeline/engines/openvino/build.py"
    project.write(name, project.read(name).replace("    return {", "    raise SystemExit(3)\n    return {"))
    project.repro("build", ok=False)
    assert not (project.root / "artifacts/engine").exists()
    project.dvc("checkout", "-f", "build")
    assert project.hashes("engine") == good


def test_a_full_disk_is_named_and_the_next_run_recovers(project, tmp_path):
    clean, disk = project.hashes(*PRODUCTS), tmp_path / "disk"
    forget_the_build(project)
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        small = project.copy(disk / "project")
        for stage, spare in (("download", 150_000), ("calibrate", 60_000), ("build", 80_000)):
            small.repro({"download": "adapters", "calibrate": "tokenize", "build": "quantize"}[stage])
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - spare))
            assert "The disk is full" in small.enginesmith("stage", stage, ok=False).output
            small.repro(stage, ok=False)
            (disk / "ballast").unlink()
        small.repro("golden")
        assert small.hashes(*PRODUCTS) == clean
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
