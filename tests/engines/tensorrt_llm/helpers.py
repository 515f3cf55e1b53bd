"""Builds and exports on the stand-in."""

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

BACKENDS = ["tensorrt", "pytorch"]
WINDOWS = tiny.token_rows([16] * 3, seed=4)


def build(zoo, backend, model=None, recipe=None, **more):
    options = {"backend": backend, "command": standin.command(), "timing_cache": None} | more
    return zoo.build("tensorrt_llm", model or zoo.model(), recipe, **options)[0]


def export(model, output, recipe, trust=False):
    output.mkdir()
    settings = {"command": standin.command(), "tensor_parallel": 1, "pipeline_parallel": 1}
    tokenizer = import_tokenizer(model)
    job = QuantizeJob(
        model=model,
        output=output,
        recipe=recipe,
        tokenizer=tokenizer,
        end_ids=end_ids(model, tokenizer),
        windows=WINDOWS,
        requirements=CheckpointRequirements(layout="tensorrt_llm", dtype="float16", settings=settings),
        trust_remote_code=trust,
    )
    export_checkpoint(job)


def ended(pid):
    deadline = time.monotonic() + 20
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not psutil.pid_exists(pid)
