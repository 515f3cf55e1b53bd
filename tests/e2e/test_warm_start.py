"""The process that imports torch once for all stages of a run. The other tests have a server of their own."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or os.path.exists("/dev/nvidiactl"), reason="stages start cold")

NOTE = """
import os, sys, time
if "torch" in sys.modules:
    assert "modelopt" not in sys.modules, "it changes transformers"
    with open("forks", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
    time.sleep(float(os.environ.get("PAUSE", 0)))
"""


@pytest.fixture
def plain(project):
    project.use_python(None)
    project.write("pipeline/__main__.py", NOTE + project.read("pipeline/__main__.py"))
    project.write("forks", "")
    return project


def forks(project):
    """The process of each stage, and its parent."""
    return [tuple(map(int, line.split())) for line in project.read("forks").splitlines()]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_stages_share_one_import_give_the_same_files_and_leave_no_process(plain):
    before = plain.hashes("checkpoint", "engine", "reference")
    plain.configure({"quantize.exclude": ["nothing"]})
    assert "matches no linear layer" in plain.repro(ok=False).output
    plain.configure({"quantize.exclude": []})
    plain.write("forks", "")
    assert "Building the OpenVINO engine" in plain.repro("--force", "build", "reference").output
    assert plain.hashes("checkpoint", "engine", "reference") == before
    stages, servers = map(set, zip(*forks(plain), strict=True))
    assert (len(stages), len(servers)) == (6, 1)
    assert eventually(lambda: ended(*servers))


def test_a_stage_and_the_server_end_when_dvc_and_its_command_are_killed(plain):
    plain.environment["PAUSE"] = "300"
    dvc = plain.start(sys.executable, "-m", "dvc", "repro", "--force", "--single-item", "tokenize")
    assert eventually(lambda: forks(plain))
    ((stage, server),) = forks(plain)
    for process in (*psutil.Process(dvc.pid).children(recursive=True), psutil.Process(dvc.pid)):
        if process.pid not in (stage, server):
            process.send_signal(signal.SIGKILL)
    dvc.communicate()
    assert eventually(lambda: ended(stage) and ended(server))
