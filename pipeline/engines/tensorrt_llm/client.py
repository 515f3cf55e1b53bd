"""Starts `worker.py` under TensorRT-LLM's interpreter, and turns whatever goes wrong there into one message."""

import contextlib
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pipeline.engines.tensorrt_llm import worker
from pipeline.errors import ConfigError, EnginesmithError
from pipeline.files import write_json

COMMAND_VARIABLE = "ENGINESMITH_TENSORRT_LLM"
TIMEOUT_VARIABLE = "ENGINESMITH_TENSORRT_LLM_TIMEOUT"
ENVIRONMENT = Path(".venv-tensorrt-llm")
# The seconds that each task has for one answer. A probe may have to wait for a container's image.
_TIMEOUTS = {
    "probe": 900,
    "load": 900,
    "run": 1800,
    "program": 1800,
    "convert": 7200,
    "quantize": 21600,
    "build": 21600,
}
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|bad_alloc|ALLOC_FAILED", re.I)
_COMPLAINT = re.compile(r"error|assert|exception|fatal", re.I)
_GRACE_S = 60
_KILL_S = 5


class WorkerError(EnginesmithError):
    """TensorRT-LLM could not be started, or failed."""

    log: Path | None = None


def project_root() -> Path:
    """A `--temp` experiment runs in a copy of the project that lacks its ignored files, and is then deleted."""
    return Path(os.environ.get("DVC_ROOT") or Path.cwd())


def resolve_command(configured: Sequence[str]) -> tuple[str, ...]:
    program, *rest = shlex.split(os.environ.get(COMMAND_VARIABLE, "")) or configured
    if os.sep not in program:
        return (program, *rest)
    path = project_root() / os.path.expanduser(program)
    # An export has no environment of its own. There, the install is the one whose server is on the PATH.
    if Path(program).parent == ENVIRONMENT / "bin" and not path.exists() and (server := shutil.which("trtllm-serve")):
        path = Path(server).with_name("python")
    return (str(path), *rest)


def _timeout(task: str) -> float:
    if not (given := os.environ.get(TIMEOUT_VARIABLE)):
        return _TIMEOUTS[task]
    if not re.fullmatch(r"0*[1-9]\d{0,7}", given):
        raise ConfigError(f"${TIMEOUT_VARIABLE} is {given!r}.", "Give a whole number of seconds, or unset it.")
    return int(given)


def scratch_folder() -> Path:
    """A new folder that the worker can see. The caller removes it."""
    return Path(tempfile.mkdtemp(prefix="tensorrt_llm-", dir=_place(".work")))


def _place(name: str) -> Path | None:
    """A folder of the workspace, which a container is sure to see; outside one, None for the system's own."""
    artifacts = project_root() / "artifacts"
    if not (artifacts.is_dir() and os.access(artifacts, os.W_OK)):
        return None
    (artifacts / name).mkdir(exist_ok=True)
    return artifacts / name


class Worker:
    """One process for one task. Put its input into `folder`, its working directory, and then call `start`."""

    def __init__(self, command: Sequence[str], *, strict: bool = False, exactly: bool = False) -> None:
        """`command` is an `engine.command`, or with `exactly` one that nothing may replace."""
        self.command = tuple(command) if exactly else resolve_command(command)
        # TensorRT and cuBLAS otherwise multiply float32 with a 10-bit mantissa.
        self._variables = {"NVIDIA_TF32_OVERRIDE": "0"} if strict else {}
        self.folder = scratch_folder()
        self.process: subprocess.Popen[bytes] | None = None
        self._task = ""
        self._busy = False
        self._unread = b""

    def start(self, task: str, arguments: dict[str, Any], launcher: Sequence[str] = ()) -> Any:
        """Returns the task's result. `launcher` is an mpirun command."""
        job = {"protocol": worker.PROTOCOL, "task": task, "arguments": arguments, "launcher": list(launcher)}
        write_json(self.folder / "job.json", job | {"environment": self._variables})
        self._task = task
        self._logs = _place("logs")
        descriptor, name = tempfile.mkstemp(prefix=f"tensorrt_llm-{task}-", suffix=".log", dir=self._logs)
        os.close(descriptor)
        self.log = Path(name)
        # Our own import path would hand it packages of the wrong versions.
        environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
        try:
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(
                    [*self.command, worker.__file__, str(self.folder)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment | {"PYTHONUNBUFFERED": "1"},
                    start_new_session=True,
                )
        except OSError as error:
            self.log.unlink()
            raise WorkerError(
                f"{self.command[0]} cannot be run ({error.strerror}).", f"Check engine.command and ${COMMAND_VARIABLE}."
            ) from error
        assert self.process.stdin
        os.set_blocking(self.process.stdin.fileno(), False)
        return self._exchange(b"")

    def ask(self, request: dict[str, Any], on_progress: Callable[[Any], None] | None = None) -> Any:
        if self.process is None or self._busy:
            raise WorkerError("This TensorRT-LLM runner is closed, or in the middle of a request.", "Open another.")
        return self._exchange(json.dumps(request).encode() + b"\n", on_progress)

    def _exchange(self, request: bytes, on_progress: Callable[[Any], None] | None = None) -> Any:
        self._busy = True
        reply: dict[str, Any] = {}
        try:
            for reply in self._replies(request, _timeout(self._task)):
                if "progress" in reply and on_progress:
                    on_progress(reply["progress"])
                elif "result" in reply:
                    self._busy = False
                    return reply["result"]
                elif "error" in reply or "status" in reply:
                    break
        except BaseException as error:
            # An interrupted request cannot be resumed, and its replies must never answer a later one.
            if isinstance(error, WorkerError):
                error.log = self.log
            self._stop(keep_log=isinstance(error, WorkerError))
            raise
        status = self._stop(keep_log=True)
        failure = self._failure(reply.get("error"), reply.get("status", status))
        failure.log = self.log
        raise failure

    def _replies(self, request: bytes, timeout: float) -> Iterator[dict[str, Any]]:
        """Send `request`, and yield replies until the worker's output ends. Neither direction ever blocks."""
        assert self.process and self.process.stdin and self.process.stdout
        inlet, outlet = self.process.stdin.fileno(), self.process.stdout.fileno()
        deadline = time.monotonic() + timeout
        while True:
            while b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                noise, mark, text = line.partition(worker.MARK.encode())
                self._log_noise(noise)
                if mark:
                    yield json.loads(text)
                    deadline = time.monotonic() + timeout
            if (left := deadline - time.monotonic()) <= 0:
                raise WorkerError(
                    f"TensorRT-LLM did not answer within {timeout} s in its {self._task} task, and was ended. "
                    f"The log is {self.log}.",
                    f"If it was only slow, set ${TIMEOUT_VARIABLE} to more seconds.",
                )
            readable, writable, _ = select.select([outlet], [inlet] if request else [], [], left)
            if writable:
                try:
                    request = request[os.write(inlet, request) :]
                except BrokenPipeError:  # its output will say why
                    request = b""
            if readable:
                if not (data := os.read(outlet, 1 << 16)):
                    self._log_noise(self._unread)
                    return
                self._unread += data

    def _log_noise(self, line: bytes) -> None:
        """Such as a container's banner, or mpirun's complaints."""
        if line.strip():
            with self.log.open("ab") as log:
                log.write(line + b"\n")

    def _failure(self, error: str | None, status: int) -> WorkerError:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - 20_000))
            tail = log.read().decode(errors="replace")
        # Indented lines are the source code in a traceback, which may speak of errors that did not happen.
        lines = [line for line in tail.splitlines() if line[:1].strip()][-40:]
        where = f"The log is {self.log}."
        if _OUT_OF_MEMORY.search(f"{error} {lines}"):
            return WorkerError(
                f"TensorRT-LLM ran out of memory in its {self._task} task. {where}",
                "Lower engine.max_batch_size, engine.max_seq_len or engine.max_num_tokens, quantize further, "
                "raise engine.tensor_parallel, or free the GPU.",
            )
        if error is None:
            number = -status if status < 0 else status - 128
            if number in signal.valid_signals() and number <= signal.SIGSYS:
                cause = ", as when the host runs out of memory" if number == signal.SIGKILL else ""
                error = f"it was ended by {signal.Signals(number).name}{cause}"
            else:
                last = next(filter(_COMPLAINT.search, reversed(lines)), lines[-1] if lines else "it printed nothing")
                error = f"{last} (exit status {status})"
        return WorkerError(f"TensorRT-LLM failed in its {self._task} task: {error.splitlines()[0][:500]}", where)

    def _stop(self, keep_log: bool) -> int:
        assert self.process and self.process.stdin and self.process.stdout
        process = self.process
        self.process = None
        try:
            # `null` ends an idle worker. Closing its stdin makes a busy one kill itself, even inside a container.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(None if self._busy else b"null\n", timeout=_KILL_S if self._busy else _GRACE_S)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not keep_log and self._logs:
            self.log.replace(self._logs / f"tensorrt_llm-{self._task}.log")
        elif not keep_log:
            self.log.unlink()
        try:
            return process.wait(_KILL_S)
        except subprocess.TimeoutExpired:  # a process that is stuck in the GPU's driver outlives any signal
            return -signal.SIGKILL

    def close(self) -> None:
        if self.process is not None:
            self._stop(keep_log=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
