import json

import pytest

from pipeline.engines.tensorrt_llm.client import COMMAND_VARIABLE
from tests.support import tensorrt_llm_standin as standin


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    (tmp_path / "artifacts").mkdir()
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))


@pytest.fixture
def machine(monkeypatch):
    """Call it to move to another stand-in machine."""
    return lambda **facts: monkeypatch.setenv(COMMAND_VARIABLE, " ".join(standin.command(**facts)))


@pytest.fixture
def calls(tmp_path, machine):
    """The arguments of every call of one name that reached the stand-in."""
    machine(record=tmp_path / "calls")
    return lambda step: [c for c in map(json.loads, (tmp_path / "calls").read_text().splitlines()) if c["step"] == step]


@pytest.fixture(scope="session")
def zoo(float16_zoo):
    """The pytorch backend has no float32."""
    return float16_zoo
