import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.console import log, quiet_libraries

quiet_libraries()
# The models are tiny and the test processes run side by side, so more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Projects copy the package with its bytecode. Under PYTHONDONTWRITEBYTECODE each stage would compile it again."""
    compileall.compile_dir(Path(__file__).parents[1] / "pipeline", quiet=1)


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """A command that is run in this process points the log at a stream that ends with its test."""
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Tiny models, adapters, checkpoints and engines, each made once. Treat them as read-only."""
    from tests.support.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def float16_zoo(tmp_path_factory):
    """For an engine that stores no float32. It rounds none of these weights, so it still equals its oracle."""
    import torch

    from tests.support.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("float16_zoo"), dtype=torch.float16)


@pytest.fixture(scope="session")
def warm_python():
    """The socket of a `warm_python.py` server."""
    with tempfile.TemporaryDirectory() as folder:  # a socket's path has to be short
        address = f"{folder}/socket"
        command = [sys.executable, Path(__file__).parent / "support/warm_python.py", "serve", address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            yield address


@pytest.fixture(scope="session")
def built_project(tmp_path_factory, zoo, warm_python):
    """A Git and DVC project around a tiny Llama, with its default INT8 OpenVINO build committed. Read-only."""
    from tests.support.project import Project

    project = Project.create(tmp_path_factory.mktemp("built") / "project", zoo.model(), warm_python)
    project.first_run = project.repro()
    project.commit()
    return project


@pytest.fixture
def project(built_project, tmp_path):
    """A copy of `built_project` with its cache, to change freely. Its path has a blank and a non-ASCII letter."""
    return built_project.copy(tmp_path / "my projéct")
