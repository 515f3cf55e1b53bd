"""`enginesmith tensorrt-llm`. The host's programs are shell scripts, and the install is the stand-in."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.cli.main import main
from pipeline.engines.opening import open_engine
from pipeline.engines.tensorrt_llm import serving
from pipeline.engines.tensorrt_llm.client import COMMAND_VARIABLE
from pipeline.engines.tensorrt_llm.engine import ENGINE
from pipeline.engines.tensorrt_llm.install import find_install
from pipeline.errors import UnsupportedError
from pipeline.files import read_json
from pipeline.trtllm_setup import confirming, host
from pipeline.trtllm_setup.installing import PINS
from tests.engines.tensorrt_llm.helpers import build
from tests.support import tensorrt_llm_standin as standin
from tests.support.comparing import TEXT
from tests.support.project import ROOT
from tests.support.zoo import engine_options

INSTALL = ["tensorrt-llm", "install"]
SOUND_PYTHON = {"version": "3.12", "library": True, "headers": True, "venv": True}


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    """Call it to describe the host. Its pip only writes its arguments into `pip.log`."""
    programs = tmp_path / "host/bin"
    inner = tmp_path / "host/environment-python"
    script(inner, f'[ "$1" = -m ] && echo "$@" >> {tmp_path}/pip.log || exec {standin.command()[0]} "$@"')
    monkeypatch.setenv("PATH", os.pathsep.join([str(programs), os.defpath]))
    monkeypatch.setenv("CUDA_HOME", str(programs.parent))
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: "libmpi.so.40")
    monkeypatch.setattr(host.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(host, "_DISK_GB", 0)

    def describe(driver="580.65.06", mpi="mpirun (Open MPI) 4.1.6", cuda="release 13.0, V13.0.88", **python):
        for name, output in {"nvidia-smi": driver, "mpirun": mpi, "nvcc": cuda}.items():
            script(programs / name, f"echo '{output}'" if output else "exit 1")
        venv = f'mkdir -p "$3/bin" && cp {inner} "$3/bin/python"'
        script(programs / "python3.12", f"[ \"$1\" = -m ] && {venv} || echo '{json.dumps(SOUND_PYTHON | python)}'")

    return describe


@pytest.mark.parametrize(
    ("facts", "messages"),
    [
        (
            {"driver": "", "mpi": "", "cuda": "", "library": False, "headers": False, "venv": False},
            ["No NVIDIA driver", "openmpi-bin", "no CUDA toolkit", "libpython3.12.so", "Python.h", "python3.12-venv"],
        ),
        (
            {"driver": "570.124.06", "mpi": "HYDRA build details", "cuda": "release 12.9", "version": "3.11"},
            ["570.124.06 is too old", "Open MPI", "is release 12.9", "needs 3.10 or 3.12"],
        ),
    ],
)
def test_all_that_the_host_lacks_is_named_before_any_download(gpu_host, tmp_path, capsys, facts, messages):
    gpu_host(**facts)
    assert main(INSTALL) == 1
    said = capsys.readouterr().err
    assert [message for message in messages if message not in said] == []
    assert not (tmp_path / ".venv-tensorrt-llm").exists()


def test_a_real_python_is_asked_for_its_version(monkeypatch):
    monkeypatch.setattr(host, "_PYTHONS", ("2.7",))
    assert f"is Python 3.{sys.version_info.minor};" in host.python_lacks(sys.executable)[0].problem
    assert "cannot be run" in host.python_lacks("no-such-python")[0].problem


def test_the_pins_are_installed_and_another_environment_is_never_lost(gpu_host, tmp_path, capsys):
    gpu_host()
    (mine := tmp_path / ".venv-tensorrt-llm/mine").parent.mkdir()
    mine.touch()
    assert main(INSTALL) == 1 and mine.exists()
    assert "--replace" in capsys.readouterr().err
    assert main([*INSTALL, "--replace"]) == 0 and not mine.exists()
    assert main(INSTALL) == 0
    assert (tmp_path / "pip.log").read_text().count(f"install --requirement {PINS / 'gpu.txt'}") == 2
    assert not ENGINE.missing(engine_options(ENGINE.name))


def test_an_existing_install_is_taken_if_it_imports(tmp_path, capsys):
    for command, message in (
        (sys.executable, "has no such package"),
        ("no-such-python", "cannot be run"),
        (" ".join(standin.command(fault="import:error")), "a planted fault"),
    ):
        assert main([*INSTALL, "--existing", command]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / ".venv-tensorrt-llm").exists()
    assert main([*INSTALL, "--existing", " ".join(standin.command(version="1.4.0rc1"))]) == 0
    assert find_install(engine_options(ENGINE.name)).version == "1.4.0rc1"


def requirements(path):
    return [line for line in path.read_text().splitlines() if not line.startswith("#")]


def test_every_package_is_pinned_and_torch_is_built_for_cuda_13():
    lines = requirements(PINS / "gpu.txt") + requirements(PINS / "python.txt")
    unpinned = [line for line in lines if not re.fullmatch(r'[\w-]+==[\w.+]+( ; python_version == "3\.1[02]")?', line)]
    assert unpinned == ["--extra-index-url https://download.pytorch.org/whl/cu130", "--requirement python.txt"]
    versions = dict(line.split("==", 1) for line in requirements(PINS / "python.txt"))
    assert {f"{name}=={versions[name]}+cu130" for name in ("torch", "torchvision")} < set(lines)
    assert versions["numpy"].startswith("1.") and int(versions["pyarrow"].split(".")[0]) < 26
    assert not [line for line in lines if "cu12" in line]
    assert set(requirements(ROOT / "requirements-tensorrt-llm.txt")) < set(lines)


def test_an_export_finds_the_projects_install(zoo, tmp_path, monkeypatch):
    """Its manifest names `.venv-tensorrt-llm/bin/python`, which is relative to a project that it has left."""
    assert main([*INSTALL, "--existing", standin.command()[0]]) == 0
    options = engine_options(ENGINE.name)
    folder = shutil.copytree(build(zoo, "pytorch", command=list(options.command)), tmp_path / "export")
    lines = [*ENGINE.shell_setup(options), f'echo "${COMMAND_VARIABLE}"', "command -v trtllm-serve"]
    command, server = subprocess.check_output(["sh", "-c", "\n".join(lines)], text=True).splitlines()
    monkeypatch.delenv("DVC_ROOT")
    monkeypatch.chdir(folder)
    with pytest.raises(UnsupportedError, match=COMMAND_VARIABLE):
        open_engine(folder)
    for name, value in ((COMMAND_VARIABLE, command), ("PATH", str(Path(server).parent))):
        with monkeypatch.context() as shell:
            shell.setenv(name, value)
            with open_engine(folder) as runner:
                assert len(runner.score(TEXT)) == len(TEXT.ids)


def confirm(tmp_path, *arguments):
    status = main(["tensorrt-llm", "confirm", "--output", str(tmp_path / "report.json"), *arguments])
    report = read_json(tmp_path / "report.json")
    assert report["finished"] and report["passed"] == (status == 0)
    assert not list((tmp_path / "artifacts/.work").iterdir())
    return report


def with_status(report, status):
    return {result["check"]: result for result in report["results"] if result["status"] == status}


def test_confirm_passes_a_sound_install_on_both_backends(tmp_path, machine):
    machine()
    report = confirm(tmp_path)
    assert report["passed"] and report["versions"]["tensorrt_llm"]["tensorrt_llm"] == "1.2.1"
    passed = {(one["backend"], one["model"], one["check"]) for one in report["results"] if one["status"] == "passed"}
    for backend in ("tensorrt", "pytorch"):
        assert {(backend, "phi3-fp8", check) for check in ("adapters", "beams", "trtllm-serve")} < passed
    assert len(passed) == len(report["results"]) == 28


@pytest.mark.parametrize(
    ("unwritten", "drops", "findings"),
    [
        ("config.json", "mlp_gate", {"trtllm-serve": "model_type", "trtllm-bench": "config", "adapters": "gate_up"}),
        ("generation_config.json", "", {"trtllm-serve": "ran past an end token"}),
    ],
)
def test_confirm_names_what_fails(tmp_path, machine, monkeypatch, unwritten, drops, findings):
    machine(drops=drops)
    write_json = serving.write_json
    monkeypatch.setattr(serving, "write_json", lambda path, value: path.name == unwritten or write_json(path, value))
    monkeypatch.setattr(confirming, "CASES", confirming.CASES[:1])
    monkeypatch.setattr(confirming, "_RUNNER_CHECKS", {"adapters": confirming._RUNNER_CHECKS["adapters"]})
    failed = with_status(confirm(tmp_path, "--backend", "tensorrt"), "failed")
    assert failed.keys() == findings.keys()
    assert all(words in failed[check]["detail"] for check, words in findings.items())


def test_confirm_keeps_the_log_of_a_failure_and_says_what_the_gpu_cannot_run(tmp_path, machine):
    machine(sm=86, fault="trtllm-build:error")
    report = confirm(tmp_path, "--backend", "tensorrt")
    assert "needs SM 89" in with_status(report, "not run")["build"]["detail"]
    assert any("a planted fault" in line for line in with_status(report, "failed")["build"]["log"])
