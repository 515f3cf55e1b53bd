"""Typing at a terminal: line editing, history, and Ctrl-C."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HISTORY_LINES = 1000


def typed_lines() -> Iterator[str]:
    """Until /exit or the end of the input. At a terminal, Ctrl-C drops the line that is being typed."""
    interactive = sys.stdin.isatty()
    with _history(interactive):
        while True:
            try:
                text = input("USER: " if interactive else "").strip()
            except EOFError:
                return
            except KeyboardInterrupt:
                if not interactive:
                    return
                print("\n[/exit or Ctrl-D leaves]")
                continue
            if text in ("/exit", "/quit"):
                return
            if text:
                yield text


@contextmanager
def stopped_by_ctrl_c(on_tokens: Callable[[list[int]], None]) -> Iterator[Callable[[list[int]], None]]:
    """Yields a callback that raises `Stop` after Ctrl-C: between two tokens, where the engine's cache is whole."""
    from pipeline.runtime.runner import Stop

    pressed: list[bool] = []

    def note(*_: object) -> None:
        if pressed:  # an engine that hangs must not hold the user
            raise KeyboardInterrupt
        pressed.append(True)

    def update(tokens: list[int]) -> None:
        on_tokens(tokens)
        if pressed:
            raise Stop

    if not sys.stdin.isatty():
        yield on_tokens
        return
    earlier = signal.signal(signal.SIGINT, note)
    try:
        yield update
    finally:
        signal.signal(signal.SIGINT, earlier)


@contextmanager
def _history(interactive: bool) -> Iterator[None]:
    if not interactive:
        yield
        return
    import readline  # importing it gives `input` line editing

    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "enginesmith/chat_history"
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        readline.read_history_file(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            readline.write_history_file(path)
