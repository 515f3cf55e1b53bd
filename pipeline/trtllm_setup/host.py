"""What a host must have before TensorRT-LLM is worth downloading."""

import ctypes.util
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from pipeline.engines.base import Missing

_PYTHONS = ("3.10", "3.12")  # those that it has wheels for
_CUDA = 13
_DRIVER = 580  # the first for CUDA 13
_DISK_GB = 25  # the environment, and pip's downloads beside it
_TIMEOUT_S = 60
_CONTAINER = "Or use NVIDIA's container, with `enginesmith tensorrt-llm install --existing`."
_ASK_PYTHON = """
import ctypes, importlib.util, json, os, sys, sysconfig
version = "%d.%d" % sys.version_info[:2]
try:
    library = bool(ctypes.CDLL("libpython%s.so" % version))
except OSError:
    library = False
headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
venv = bool(importlib.util.find_spec("ensurepip"))
print(json.dumps({"version": version, "library": library, "headers": headers, "venv": venv}))
"""


def host_lacks(python: str, folder: Path) -> list[Missing]:
    """Everything at once, so that one round of mending is enough. `folder` is where the environment will go."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return [Missing(f"The pins are for Linux x86_64, not {platform.system()} {platform.machine()}.", _CONTAINER)]
    return [*_driver_lacks(), *python_lacks(python), *_mpi_lacks(), *_toolkit_lacks(), *_disk_lacks(folder)]


def driver_version() -> str | None:
    match = re.match(r"\d+(\.\d+)+", _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"))
    return match[0] if match else None


def python_lacks(python: str, *, native: bool = True) -> list[Missing]:
    """`native` adds what TensorRT-LLM's own libraries, and the kernels that it compiles, need of Python."""
    remedy = "Run `apt-get install python3.12 python3.12-dev python3.12-venv`, or name another with --python."
    try:
        found = json.loads(_output(python, "-I", "-c", _ASK_PYTHON))
    except ValueError:
        return [Missing(f"{python} cannot be run.", remedy)]
    version = found["version"]
    if version not in _PYTHONS:
        return [Missing(f"{python} is Python {version}; TensorRT-LLM needs {' or '.join(_PYTHONS)}.", remedy)]
    missing = []
    development = f"Run `apt-get install python{version}-dev`."
    if not found["venv"]:
        missing.append(Missing(f"{python} cannot make environments.", f"Run `apt-get install python{version}-venv`."))
    if native and not found["headers"]:
        missing.append(Missing(f"{python} has no Python.h.", development))
    if native and not found["library"]:
        missing.append(Missing(f"{python} cannot load libpython{version}.so.", development))
    return missing


def _driver_lacks() -> list[Missing]:
    version = driver_version()
    remedy = f"Install NVIDIA's driver {_DRIVER} or later, and check `nvidia-smi`."
    if version is None:
        return [Missing("No NVIDIA driver answers.", remedy)]
    if int(version.split(".")[0]) < _DRIVER:
        return [Missing(f"The NVIDIA driver {version} is too old for CUDA {_CUDA}.", remedy)]
    return []


def _mpi_lacks() -> list[Missing]:
    remedy = "Run `apt-get install openmpi-bin libopenmpi-dev`."
    if not re.search("Open MPI|OpenRTE", _output("mpirun", "--version")):
        return [Missing("Open MPI's mpirun is not on the PATH.", remedy)]
    if not ctypes.util.find_library("mpi"):
        return [Missing("Open MPI's libmpi cannot be found.", f"{remedy} Or add its folder to $LD_LIBRARY_PATH.")]
    return []


def _toolkit_lacks() -> list[Missing]:
    """It compiles kernels while it runs, and looks for the compiler in this order."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    remedy = f"Install the CUDA {_CUDA} toolkit, and set $CUDA_HOME to its folder."
    release = re.search(r"release (\d+)\.\d+", _output(nvcc, "--version"))
    if release is None:
        return [Missing(f"There is no CUDA toolkit: {nvcc} cannot be run.", remedy)]
    if int(release[1]) != _CUDA:
        return [Missing(f"The CUDA toolkit of {nvcc} is {release[0]}.", remedy)]
    return []


def _disk_lacks(folder: Path) -> list[Missing]:
    free = shutil.disk_usage(folder.parent).free / 1e9
    if folder.exists() or free >= _DISK_GB:
        return []
    return [Missing(f"{folder.parent} has {free:.0f} GB free; the install needs about {_DISK_GB}.", "Free some space.")]


def _output(*command: str) -> str:
    """Nothing, if the command is missing or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return ""
