"""Builds and exports on the stand-in."""

import time

import psutil

from pipeline.engines.tensorrt_llm.checkpoint import calibrate
from pipeline.formats import CheckpointRequirements
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.standalone import make_checkpoint
from pipeline.text.tokenizer_import import end_ids, import_tokenizer
from tests.support import tensorrt_llm_standin as standin
from tests.support import tiny

BACKENDS = ["tensorrt", "pytorch"]
WINDOWS = tiny.token_rows([16] * 3, seed=4)


def build(zoo, backend, model=None, recipe=None, **more):
    dtype = "float16" if backend == "pytorch" else "float32"
    options = {"backend": backend, "command": standin.command(), "timing_cache": None, "dtype": dtype} | more
    return zoo.build("tensorrt_llm", model or zoo.model(), recipe, **options)[0]


def export(model, output, recipe, trust=False):
    output.mkdir()
    settings = {"command": standin.command(), "tensor_parallel": 1, "pipeline_parallel": 1}
    tokenizer = import_tokenizer(model)
    job = CalibrateJob(
        model=model,
        output=output,
        recipe=recipe,
        windows=WINDOWS,
        requirements=CheckpointRequirements(layout="tensorrt_llm", dtype="float16", settings=settings),
        trust_remote_code=trust,
    )
    make_checkpoint(job, tokenizer, end_ids(model, tokenizer), calibrate)


def ended(pid):
    deadline = time.monotonic() + 20
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not psutil.pid_exists(pid)
