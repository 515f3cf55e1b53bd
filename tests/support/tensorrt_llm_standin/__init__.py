"""A strict stand-in for a TensorRT-LLM install. It is not TensorRT-LLM, and shows nothing about its kernels.

`site/` has a `tensorrt_llm` package that takes only the keywords in `contract.json`, copies the shapes, padding and
faults of the real one's source, and computes with transformers. `command()` gives the `engine.command` that runs it.
A comment names the file of TensorRT-LLM that a fault comes from, relative to its `tensorrt_llm` package or repository.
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
VERSIONS = ("1.1.0", "1.2.1", "1.3.0rc5", "1.3.0", "1.4.0rc1", "1.5.0")


@cache
def _environment():
    """A folder like a virtual environment, whose programs are forked from a process that has imported torch."""
    root = Path(tempfile.mkdtemp(prefix="standin-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    launch = shlex.join([sys.executable, "-ISs", str(HERE / "launch.py"), str(root / "socket")])
    tools = {f"trtllm-{tool}": f"trtllm_{tool}.py" for tool in ("build", "serve", "bench", "eval")}
    for name, script in {"python": "", "mpirun": "mpirun.py", **tools}.items():
        (root / name).write_text(f'#!/bin/sh\nexec {launch} {shlex.quote(str(HERE / script)) if script else ""} "$@"\n')
        (root / name).chmod(0o755)
    for version in VERSIONS:
        (folder := root / version / f"tensorrt_llm-{version}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.support.tensorrt_llm_standin.forkserver", str(root)],
        cwd=HERE.parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return root


def command(**machine):
    """`machine` may set version, sm, gpus, memory (`unified`) and record (a file of calls), and plant these:

    fault: `<step>:<memory|crash|error|hang>`
    drops: the adapter slots that are silently left out, separated by commas
    overlooks: what the quantizer silently passes over: `attention`, `group_size`, `everything` or a layer's name
    """
    settings = [f"STANDIN_{key.upper()}={value}" for key, value in machine.items()]
    return [*(["env", *settings] if settings else []), str(_environment() / "python")]
