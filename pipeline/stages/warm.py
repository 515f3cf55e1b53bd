"""Runs stages in forks of one process that has imported torch and transformers, which takes seconds each time.

The first stage that wants it starts that process, and it ends with the `dvc` that ran the stage.
A fork takes over the caller's streams and environment, and ends if the caller does.
"""

import atexit
import gc
import hashlib
import importlib
import json
import os
import runpy
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from pipeline.graph import STAGES

_STAGE_VARIABLE = "DVC_STAGE"  # DVC sets it for each stage's command
_OF_THE_SHELL = (_STAGE_VARIABLE, "_", "SHLVL")
_POLL_S = 0.05
_KILLED = 137
# Each large tensor is fresh memory. In pages of 4 kB, the kernel's faults take a tenth of a small model's evaluation.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def available() -> bool:
    """Not with an NVIDIA GPU: a library may start CUDA on import, and CUDA does not survive a fork."""
    gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    cold = "torch" not in sys.modules and "ENGINESMITH_COLD" not in os.environ
    return sys.platform == "linux" and cold and not gpu and running_dvc() is not None


def start() -> None:
    """Without waiting for it."""
    _connect().close()


def run(arguments: Sequence[str]) -> int:
    """As `python -m pipeline ARGUMENTS`. Returns its exit status."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the fork too, which cleans up and reports
    with _connect() as connection:
        try:
            socket.send_fds(connection, [b"."], [0, 1, 2])
            connection.sendall(json.dumps([dict(os.environ), arguments]).encode() + b"\n")
            answer = connection.recv(1)
        except ConnectionError:
            answer = b""
    if not answer:
        print(
            "error: The stage was killed, or crashed.\n  See artifacts/logs/. Memory may have run out.", file=sys.stderr
        )
    return answer[0] if answer else _KILLED


def running_dvc() -> psutil.Process | None:
    if _STAGE_VARIABLE in os.environ:
        with suppress(psutil.Error):
            parents = psutil.Process().parents()
            outside = next((parent for parent in parents if _STAGE_VARIABLE not in parent.environ()), None)
            # The first process of the system adopts a stage whose `dvc` was killed.
            return outside if outside and any("dvc" in word for word in outside.cmdline()) else None
    return None


def _connect() -> socket.socket:
    dvc = running_dvc() or psutil.Process()
    environment = sorted(item for item in os.environ.items() if item[0] not in _OF_THE_SHELL)
    identity = repr([dvc.pid, dvc.create_time(), os.getcwd(), sys.executable, environment])
    address = f"\0enginesmith-{hashlib.sha256(os.fsencode(identity)).hexdigest()}"
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address)
            server.listen()
            command = [sys.executable, "-m", __name__, str(server.fileno()), str(dvc.pid)]
            silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.Popen(command, pass_fds=[server.fileno()], env=_HUGE_PAGES | os.environ, **silent)
            connection.connect(address)
    if not _is_own(connection):
        raise PermissionError(f"Another user holds the socket {address[1:]}.")
    return connection


def _is_own(connection: socket.socket) -> bool:
    """A socket without a file has no permissions, so each side asks who the other is."""
    credentials = struct.Struct("3i")
    _, user, _ = credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
    return user == os.geteuid()


def _serve(server: socket.socket, dvc: psutil.Process) -> socket.socket | None:
    """Returns a connection in each fork, and None in the server once `dvc` has ended."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()
    # The stage's own import will fail again, where the user sees it.
    with suppress(Exception):
        _import_ahead()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server.settimeout(_POLL_S)
    while dvc.is_running() and dvc.status() != psutil.STATUS_ZOMBIE:
        with suppress(TimeoutError):
            connection, _ = server.accept()
            if _is_own(connection) and os.fork() == 0:
                server.close()
                return connection
            connection.close()
    return None


def _import_ahead() -> None:
    """Never ModelOpt: it changes transformers, which must stay as it is for the reference."""
    from pydantic import TypeAdapter  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin, PreTrainedModel  # noqa: F401

    for name in ("running", *(stage.name for stage in STAGES.values() if stage.warm)):
        importlib.import_module(f"pipeline.stages.{name}")


def _become_stage(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    if not streams:
        return  # it was only started
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The old objects take them for the files that they were.
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    environment, arguments = json.loads(connection.makefile().readline())
    for name in _HUGE_PAGES:
        del os.environ[name]  # a process that the stage starts is as the user would start it
    os.environ.update(environment)
    sys.argv[1:] = arguments
    threading.Thread(target=_end_with_caller, args=[connection], daemon=True).start()
    status = 1
    try:
        runpy.run_module("pipeline", run_name="__main__")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except Exception:
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    sys.stdout.flush()
    connection.sendall(bytes([status]))
    os._exit(status)


def _end_with_caller(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        if caller := _serve(socket.socket(fileno=int(sys.argv[1])), psutil.Process(int(sys.argv[2]))):
            _become_stage(caller)
    os._exit(0)  # unloading torch takes a second
