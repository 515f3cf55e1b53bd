"""What reaches the screen: our own log and progress. Library noise goes to a file."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

T = TypeVar("T")
log = logging.getLogger("pipeline")

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TRTLLM_NO_USAGE_STATS": "1",
}
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
_HEARTBEAT_S = 15


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno == logging.WARNING else "") + record.getMessage()


def quiet_libraries() -> None:
    """Switch telemetry off. Libraries read these on import, so call it first."""
    os.environ.update(_NO_TELEMETRY)
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def show_log(stream: TextIO, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.setLevel(level)
    log.propagate = False


@contextmanager
def noise_to(path: Path) -> Iterator[None]:
    """Send descriptors 1 and 2 to `path`, which catches native libraries too. Our log stays on the screen."""
    path.parent.mkdir(parents=True, exist_ok=True)
    out = os.dup(1)
    err = os.dup(2)
    handlers = log.handlers
    with path.open("wb") as sink, os.fdopen(out, "w", errors="replace") as screen:
        show_log(screen, log.level)
        os.dup2(sink.fileno(), 1)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os.dup2(out, 1)
                os.dup2(err, 2)
                os.close(err)
                log.handlers = handlers


@contextmanager
def working(label: str) -> Iterator[None]:
    """Announce a step of unknown length, and say now and then that it is still going."""
    start = time.monotonic()
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            log.info("  %s: %.0f s so far", label, time.monotonic() - start)

    log.info("%s", label)
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def track(items: Sequence[T], label: str, unit: str = "", *, start: int = 0) -> Iterator[T]:
    """Iterate from `start` on, with a progress bar on a terminal, or with an occasional line elsewhere."""
    from tqdm import tqdm

    screen = next((handler.stream for handler in log.handlers if isinstance(handler, logging.StreamHandler)), None)
    rest = items[start:]
    if screen is not None and screen.isatty() and log.isEnabledFor(logging.INFO):
        style: dict[str, Any] = {"unit": f" {unit}", "leave": False, "delay": 0.5, "dynamic_ncols": True}
        yield from tqdm(rest, desc=label, total=len(items), initial=start, file=screen, **style)
        return
    began = last = time.monotonic()
    for done, item in enumerate(rest):
        if (now := time.monotonic()) - last > _HEARTBEAT_S:
            left = tqdm.format_interval((now - began) / done * (len(rest) - done))
            log.info("  %s: %s, %s left", label, f"{start + done} of {len(items)} {unit}".rstrip(), left)
            last = now
        yield item
