"""Sweeps: their plan, and real runs on Ray, embedded and on two nodes. Everything stays on loopback."""

import io
import json
import os
import tarfile
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from pipeline.errors import ConfigError
from pipeline.experiments.cluster import LOOPBACK, Scheduler, connected, without_api_server
from pipeline.experiments.trials import Step, plan_steps, plan_trials
from pipeline.experiments.worker import WORK_DIR_VARIABLE, Job, WorkSite
from pipeline.planning.pins import Pins
from pipeline.planning.sweeps import expand
from tests.support.project import ENVIRONMENT, ROOT


def trace_stages(project):
    """Returns a function that lists (stage, folder) for each stage started since, whoever started it."""
    path = project.root / ".venv/trace"
    path.touch()
    first, rest = project.read(".venv/bin/python").split("\n", 1)
    project.write(".venv/bin/python", f"{first}\necho \"$4 $PWD\" >> '{path}'\n{rest}")
    return lambda: [tuple(line.split(" ", 1)) for line in path.read_text().splitlines()]


def experiments(project):
    commits = json.loads(project.dvc("exp", "show", "--json").output)
    return {found["name"]: found["revs"][0]["data"] for commit in commits for found in commit["experiments"] or ()}


@pytest.fixture
def ray_folder(monkeypatch):
    """Ray's sockets need a short path."""
    for name, value in (LOOPBACK | ENVIRONMENT).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("ray", reason="needs EXTRAS=sweep")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield folder


@pytest.fixture
def cluster(ray_folder, tmp_path, monkeypatch):
    """`add(name, ...)` starts a node with a work folder of that name. The first is the head."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "for-tests")
    from ray.cluster_utils import Cluster

    cluster = Cluster()

    def add(name, **options):
        monkeypatch.setenv(WORK_DIR_VARIABLE, str(tmp_path / name))
        with without_api_server():
            return cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **options)

    cluster.add = add
    yield cluster
    cluster.shutdown()


def test_hydras_sweep_syntax():
    conf = ROOT / "conf"
    assert expand(["a=1,2", "b=x", "+c=[1,2],[3]"], conf) == [
        ("a=1", "b=x", "+c=[1,2]"),
        ("a=1", "b=x", "+c=[3]"),
        ("a=2", "b=x", "+c=[1,2]"),
        ("a=2", "b=x", "+c=[3]"),
    ]
    assert expand(["a=range(32,97,32)"], conf) == [("a=32",), ("a=64",), ("a=96",)]
    assert expand(["quantize=glob(int4*)"], conf) == [(f"quantize=int4{kind}",) for kind in ("", "_awq", "_gptq")]
    assert expand(["a='x,y',z", "~b"], conf) == [("a='x,y'", "~b"), ("a=z", "~b")]
    for bad in (["a"], ["a=interval(0,1)"], ["a=1", "a=2"], ["quantize=glob(zz*)"], ["a=[1"]):
        with pytest.raises(ConfigError):
            expand(bad, conf)


def test_each_distinct_stage_is_in_one_step_and_the_impossible_are_left_out(built_project, monkeypatch, tmp_path):
    monkeypatch.chdir(built_project.root)
    arguments = ["quantize=int8,int4,fp8", "quantize.group_size=auto,32", "engine.max_batch_size=2,3"]
    options = {"baseline": "0", "prefix": "my try", "check_machine": True}
    trials, skipped = plan_trials(arguments, Path("conf"), Pins({}, tmp_path), **options)
    reasons = Counter("fp8" if "not take quantize=fp8" in reason else reason[:20] for _, reason in skipped)
    assert reasons == {"fp8": 4, "It is the same build": 2}
    assert trials[0].name.startswith("my-try-int8-auto-2-") and trials[0].gpus == 0
    steps = plan_steps(trials)
    counts = Counter(stage for step in steps for stage in step.stages)
    assert (counts["download"], counts["reference"], counts["quantize"], counts["build"]) == (1, 1, 3, 6)
    assert all(steps.index(earlier) < steps.index(step) for step in steps for earlier in step.after)
    assert sum(step.last for step in steps) == 6

    arguments = ["quantize=int4_awq", "quantize.head=none,int8", "evaluate.size=2,3"]
    steps = plan_steps(plan_trials(arguments, Path("conf"), Pins({}, tmp_path), **options)[0])
    counts = Counter(stage for step in steps for stage in step.stages)
    assert (counts["calibrate"], counts["quantize"], counts["record"], counts["evaluate"]) == (1, 2, 2, 4)
    assert all(steps.index(earlier) < steps.index(step) for step in steps for earlier in step.after)

    arguments = ["engine=tensorrt_llm", "quantize=none", "engine.tensor_parallel=1,2"]
    trials, skipped = plan_trials(arguments, Path("conf"), Pins({}, tmp_path), **options | {"check_machine": False})
    assert [(trial.gpus, trial.timed_on_cpu) for trial in trials] == [(1, False), (2, False)], skipped


def test_an_embedded_sweep_survives_a_failure_and_repeats_only_what_is_missing(project, ray_folder):
    started = trace_stages(project)
    project.configure({"gate.min_total_top1": 0.01, "benchmark.baseline": False})
    before = project.run("git", "status", "--porcelain").output
    arguments = ["sweep", "quantize=int4,fp8", "quantize.exclude=[nothing],[]"]
    sweep, hosts, programs = (
        project.start(project.root / ".venv/bin/python", "-m", "pipeline", *arguments),
        set(),
        set(),
    )
    while sweep.poll() is None:
        for process in [psutil.Process(sweep.pid), *psutil.Process(sweep.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
                programs |= {Path(word).name for word in process.cmdline()[:3]}
        time.sleep(0.5)
    output = sweep.stdout.read()
    assert sweep.returncode == 1, output
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "raylet" in programs and "dashboard.py" not in programs
    assert output.index("Skipping quantize=fp8") < output.index("2 to run") < output.index("[1/")
    assert "matches no linear layer" in output.partition("Failed: quantize=int4 quantize.exclude=[nothing]")[2]
    counts = Counter(stage for stage, _ in started())
    assert (counts["download"], counts["reference"], counts["calibrate"], counts["benchmark"]) == (0, 0, 2, 1)
    assert project.run("git", "status", "--porcelain").output == before

    again = project.enginesmith(*arguments, "--dry").output
    assert "1 to run, 1 done already" in again
    name = output.partition("dvc exp apply ")[2].split()[0]
    project.dvc("exp", "apply", name)
    assert project.json("artifacts/engine/manifest.json")["recipe"]["format"] == "int4"
    applied = project.repro()
    assert applied.ran == set() and "Overrides in force: quantize=int4" in applied.output


def test_two_nodes_share_through_a_remote_and_outlive_the_loss_of_one(project, cluster, tmp_path):
    arguments = ["sweep", "quantize=int4", "engine.max_batch_size=2,3", "benchmark.baseline=false"]
    project.configure({"gate.min_total_top1": 0.01})
    cluster.add("first", num_cpus=1)
    second = cluster.add("second", num_cpus=1)
    arguments += ["--address", cluster.address]
    project.dvc("remote", "add", "--default", "storage", os.path.relpath(tmp_path / "remote", project.root))
    started = trace_stages(project)
    sweep = project.start(project.root / ".venv/bin/python", "-m", "pipeline", *arguments)
    while not any(stage == "build" and folder.startswith(str(tmp_path / "second")) for stage, folder in started()):
        assert sweep.poll() is None, sweep.stdout.read()
        time.sleep(0.1)
    cluster.remove_node(second, allow_graceful=False)
    output = sweep.communicate(timeout=900)[0]
    assert sweep.returncode == 0 and "was lost; trying again" in output, output
    counts = Counter(stage for stage, _ in started())
    assert [counts[stage] for stage in ("download", "reference", "quantize", "build", "benchmark")] == [1, 1, 1, 3, 2]
    assert not any(stage == "evaluate" and folder.startswith(str(tmp_path / "second")) for stage, folder in started())

    found = experiments(project)
    sizes = {data["params"]["params.yaml"]["data"]["engine"]["max_batch_size"]: name for name, data in found.items()}
    assert sorted(sizes) == [2, 3]
    project.dvc("exp", "apply", sizes[3])
    assert project.json("artifacts/engine/manifest.json")["limits"]["max_batch_size"] == 3
    assert project.repro().ran == set()
    # A node that did not evaluate needs the metrics too, or else it evaluates again.
    for output in yaml.safe_load(project.read("dvc.lock"))["stages"]["evaluate"]["outs"]:
        assert (tmp_path / "remote/files/md5" / output["md5"][:2] / output["md5"][2:]).exists(), output["path"]


def step(name, gpus, stages):
    trial = SimpleNamespace(name=name, gpus=gpus, timed_on_cpu=not gpus)
    return type("SmallStep", (Step,), {"memory_gb": 0.001})((trial,), stages)


def scheduler_of(command, folder):
    """For a project whose one stage, `note`, runs that command."""
    files = {"dvc.yaml": yaml.safe_dump({"stages": {"note": {"cmd": command}}}), ".dvc/config": ""}
    tarfile.open(fileobj=(empty := io.BytesIO()), mode="w").close()
    site = WorkSite(root=folder, work_dir=None, cache={}, remote=None, push_weights=False)

    def job(step):
        return Job(site=site, experiment="x", stages=step.stages, files=files, wanted=("note",))

    return Scheduler(empty.getvalue(), job, cpus=1)


def test_a_sweep_ends_when_its_last_worker_is_lost(cluster, tmp_path):
    cluster.add("head", num_cpus=0)
    worker = cluster.add("worker", num_cpus=1)
    started = tmp_path / "started"

    def remove_the_worker():
        while not started.exists():
            time.sleep(0.1)
        cluster.remove_node(worker, allow_graceful=False)

    threading.Thread(target=remove_the_worker, daemon=True).start()
    steps = [step(name, 0, ["note"]) for name in ("running", "queued")]
    with connected(cluster.address):
        done = dict(scheduler_of(f"touch '{started}'; sleep 300", tmp_path).run(steps))
    assert ["No node of the cluster has a CPU" in done[step].log for step in steps] == [True, True]


def test_gpus_are_reserved_whole_and_a_cpu_benchmark_has_its_node(cluster, tmp_path):
    """Ray is told of two GPUs that need not exist. The one stage notes what it was given, and when it ran."""
    cluster.add("node", num_cpus=3, num_gpus=2)
    note = 'date +%s.%N > note; echo "[$CUDA_VISIBLE_DEVICES]" >> note; sleep 2; date +%s.%N >> note'
    steps = [step("one", 1, ["note"]), step("cpu", 0, ["note"]), step("timed", 0, []), step("two", 2, [])]
    with connected(cluster.address):
        done = dict(scheduler_of(note, tmp_path).run([*steps, too_many := step("three", 3, ["note"])]))
    assert "No node of the cluster has 3 GPUs" in done[too_many].log
    assert all(done[step].ok for step in steps), [result.log for result in done.values()]
    notes = {step.trials[0].name: done[step].files["note"].decode().split() for step in steps}
    assert {name: len(json.loads(note[1])) for name, note in notes.items()} == {
        "one": 1,
        "cpu": 0,
        "timed": 0,
        "two": 2,
    }
    overlapping = {
        (a, b)
        for a, b in combinations(notes, 2)
        if float(notes[a][0]) < float(notes[b][2]) and float(notes[b][0]) < float(notes[a][2])
    }
    assert overlapping <= {("one", "cpu"), ("cpu", "two")}
