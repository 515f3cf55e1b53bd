"""Starts `worker.py` under TensorRT-LLM's interpreter, and turns whatever goes wrong there into one message."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from pipeline.engines.tensorrt_llm import worker
from pipeline.errors import EnginesmithError
from pipeline.files import write_json

COMMAND_VARIABLE = "ENGINESMITH_TENSORRT_LLM"
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|bad_alloc|ALLOC_FAILED", re.I)
_COMPLAINT = re.compile(r"error|assert|exception|fatal", re.I)
_GRACE_S = 60


class WorkerError(EnginesmithError):
    """TensorRT-LLM could not be started, or failed."""


def project_root() -> Path:
    """A `--temp` experiment runs in a copy of the project that lacks its ignored files, and is then deleted."""
    return Path(os.environ.get("DVC_ROOT") or Path.cwd())


def resolve_command(configured: Sequence[str]) -> tuple[str, ...]:
    program, *rest = shlex.split(os.environ.get(COMMAND_VARIABLE, "")) or configured
    return (str(project_root() / os.path.expanduser(program)) if os.sep in program else program, *rest)


def _place(name: str) -> Path | None:
    """A folder of the workspace, which a container is sure to see; outside one, None for the system's own."""
    artifacts = project_root() / "artifacts"
    if not (artifacts.is_dir() and os.access(artifacts, os.W_OK)):
        return None
    (artifacts / name).mkdir(exist_ok=True)
    return artifacts / name


class Worker:
    """One process for one task. Put its input into `folder`, its working directory, and then call `start`."""

    def __init__(self, command: Sequence[str], *, strict: bool = False) -> None:
        self.command = resolve_command(command)
        # TensorRT and cuBLAS otherwise multiply float32 with a 10-bit mantissa.
        self._variables = {"NVIDIA_TF32_OVERRIDE": "0"} if strict else {}
        self.folder = Path(tempfile.mkdtemp(prefix="tensorrt_llm-", dir=_place(".work")))
        self.process: subprocess.Popen[bytes] | None = None
        self._task, self._busy = "", False

    def start(self, task: str, arguments: dict[str, Any], launcher: Sequence[str] = ()) -> Any:
        """Returns the task's result. `launcher` is an mpirun command."""
        job = {"protocol": worker.PROTOCOL, "task": task, "arguments": arguments, "launcher": list(launcher)}
        write_json(self.folder / "job.json", job | {"environment": self._variables})
        self._task, self._logs = task, _place("logs")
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
        return self._reply()

    def ask(self, request: dict[str, Any], on_progress: Callable[[Any], None] | None = None) -> Any:
        if self.process is None or self._busy:
            raise WorkerError("This TensorRT-LLM runner is closed, or in the middle of a request.", "Open another.")
        self._send(request)
        return self._reply(on_progress)

    def _send(self, request: dict[str, Any] | None) -> None:
        assert self.process and self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # reading the reply then finds out why
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()

    def _reply(self, on_progress: Callable[[Any], None] | None = None) -> Any:
        assert self.process and self.process.stdout
        self._busy = True
        reply: dict[str, Any] = {}
        try:
            for line in self.process.stdout:
                noise, mark, text = line.partition(worker.MARK.encode())
                if noise.strip():  # a container's banner, or mpirun
                    with self.log.open("ab") as log:
                        log.write(noise)
                reply = json.loads(text) if mark else {}
                if "progress" in reply and on_progress:
                    on_progress(reply["progress"])
                elif "result" in reply:
                    self._busy = False
                    return reply["result"]
                elif "error" in reply or "status" in reply:
                    break
        except BaseException:
            # An interrupted request cannot be resumed, and its replies must never answer a later one.
            self._stop(keep_log=False)
            raise
        status = self._stop(keep_log=True)
        raise self._failure(reply.get("error"), reply.get("status", status))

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
        process, self.process = self.process, None
        try:
            # Closing its stdin makes a busy worker kill itself, even inside a container.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=5 if self._busy else _GRACE_S)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        if not keep_log and self._logs:
            self.log.replace(self._logs / f"tensorrt_llm-{self._task}.log")
        elif not keep_log:
            self.log.unlink()
        return process.wait()

    def close(self) -> None:
        if self.process is not None:
            if not self._busy:
                self._send(None)
            self._stop(keep_log=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
