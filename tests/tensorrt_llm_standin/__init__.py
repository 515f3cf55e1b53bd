"""A strict stand-in for a TensorRT-LLM install. It is not TensorRT-LLM, and shows nothing about its kernels.

`site/` has a `tensorrt_llm` package that takes only the keywords in `contract.json`, copies the shapes, padding and
quirks of the real one's source, and computes with transformers. `command()` gives the `engine.command` that runs it.
"""

import atexit
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
VERSIONS = ("1.1.0", "1.2.1", "1.3.0")


@cache
def _environment():
    """A folder like a virtual environment, whose programs are forked from a process that has imported torch."""
    root = Path(tempfile.mkdtemp(prefix="standin-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    launch = shlex.join([sys.executable, "-ISs", str(HERE / "launch.py"), str(root / "socket")])
    for name, script in {"python": "", "trtllm-build": "trtllm_build.py", "mpirun": "mpirun.py"}.items():
        (root / name).write_text(f'#!/bin/sh\nexec {launch} {shlex.quote(str(HERE / script)) if script else ""} "$@"\n')
        (root / name).chmod(0o755)
    for version in VERSIONS:
        (folder := root / version / f"tensorrt_llm-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.tensorrt_llm_standin.forkserver", str(root)],
        cwd=HERE.parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return root


def command(**machine):
    """`machine` may set version, sm, gpus, fault (`<step>:<memory|crash|error|hang>`) and record (a file of calls)."""
    settings = [f"STANDIN_{key.upper()}={value}" for key, value in machine.items()]
    return [*(["env", *settings] if settings else []), str(_environment() / "python")]
