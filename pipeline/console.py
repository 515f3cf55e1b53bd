"""What reaches the screen: our own log and progress. Library noise goes to a file."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
_PROGRESS_LINE_S = 15
_BAR: dict[str, Any] = {"leave": False, "dynamic_ncols": True}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno == logging.WARNING else "") + record.getMessage()


class _Handler(logging.StreamHandler[TextIO]):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self.on_terminal = stream.isatty()

    def emit(self, record: logging.LogRecord) -> None:
        """Above the progress bars, if there can be any."""
        tqdm = sys.modules.get("tqdm")
        with tqdm.tqdm.external_write_mode(self.stream) if tqdm and self.on_terminal else nullcontext():
            super().emit(record)


def quiet_libraries() -> None:
    """Switch telemetry off. Libraries read these on import, so call it first."""
    os.environ.update(_NO_TELEMETRY)
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def show_log(stream: TextIO, level: int = logging.INFO) -> None:
    handler = _Handler(stream)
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
    """Announce a step of unknown length."""
    log.info("%s", label)
    with clock():
        yield


@contextmanager
def clock(label: str = "") -> Iterator[None]:
    """On a terminal, one line shows the time so far, and is erased at the end."""
    if (screen := _terminal()) is None:
        yield
        return
    from tqdm import tqdm

    done = threading.Event()
    with tqdm(desc=label, bar_format="  {elapsed} {desc}", file=screen, delay=2, miniters=1, **_BAR) as line:

        def tick() -> None:
            while not done.wait(1):
                line.update()

        ticking = threading.Thread(target=tick, daemon=True)
        ticking.start()
        try:
            yield
        finally:
            done.set()
            ticking.join()


def track(items: Sequence[T], label: str, unit: str = "", *, start: int = 0) -> Iterator[T]:
    """Iterate from `start` on, with a progress bar on a terminal, or with an occasional line elsewhere."""
    from tqdm import tqdm

    rest = items[start:]
    if screen := _terminal():
        look = f"  {{desc}}: {{n}} of {{total}} {unit}".rstrip() + " |{bar:20}| {remaining} left"
        yield from tqdm(rest, label, len(items), initial=start, file=screen, bar_format=look, delay=0.5, **_BAR)
        return
    began = last = time.monotonic()
    for done, item in enumerate(rest):
        if (now := time.monotonic()) - last > _PROGRESS_LINE_S:
            left = tqdm.format_interval((now - began) / done * (len(rest) - done))
            log.info("  %s: %s, %s left", label, f"{start + done} of {len(items)} {unit}".rstrip(), left)
            last = now
        yield item


def _terminal() -> TextIO | None:
    """The stream of our log, if a person is watching it."""
    screens = (handler.stream for handler in log.handlers if isinstance(handler, _Handler) and handler.on_terminal)
    return next(screens, None) if log.isEnabledFor(logging.INFO) else None
