import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from pipeline.engines.building import build_engine
from pipeline.engines.opening import open_engine
from pipeline.engines.tensorrt_llm.checkpoint import export_checkpoint
from pipeline.engines.tensorrt_llm.client import COMMAND_VARIABLE, Worker, WorkerError
from pipeline.errors import ArtifactError, InputError, UnsupportedError
from pipeline.files import folder_files, read_json, write_json
from pipeline.formats import CheckpointRequirements
from pipeline.manifest import read_manifest
from pipeline.quantization.export import QuantizeJob
from pipeline.runtime.runner import Prompt, Sampling
from pipeline.text.tokenizer_import import end_ids, import_tokenizer
from tests.support.comparing import GREEDY, PROMPTS, TEXT, beams, kl
from tests.support import tensorrt_llm_standin as standin
from tests.support import tiny
from tests.support.zoo import LIMITS, engine_options, recipe_for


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


