"""The kernels' tests without a GPU, in a process of their own, since Triton chooses its interpreter on import."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TRITON = Path(sys.prefix) / "triton"


@pytest.mark.skipif(not TRITON.exists(), reason="`make .venv/triton` installs Triton")
def test_the_kernels_pass_their_tests_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_aoti_kernels.py")]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(TRITON), "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and re.search(r"\d\d passed", run.stdout), run.stdout + run.stderr
