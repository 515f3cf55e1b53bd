"""What a person sees of a long step, and what a log file keeps of it."""

import io
import itertools
import time

import pytest

from pipeline import console
from pipeline.console import log, show_log, track, working


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """Those that stay on the screen: a carriage return writes over its line."""
        shown = []
        for line in self.getvalue().split("\n"):
            text = ""
            for part in line.split("\r"):
                text = part + text[len(part) :]
            shown.append(text.rstrip())
        return list(filter(None, shown))


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", log.propagate)


def test_a_terminal_shows_a_clock_and_keeps_only_the_messages():
    show_log(screen := Terminal())
    with working("Compiling"):
        while "00:0" not in screen.getvalue():
            time.sleep(0.05)
        log.warning("It is large.")
    assert screen.lines() == ["Compiling", "warning: It is large."]


def test_a_log_file_gets_the_share_that_is_done_and_no_clock(monkeypatch):
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": itertools.count(step=10).__next__}))
    show_log(file := io.StringIO())
    with working("Calibrating"):
        assert list(track(range(5), "Rounding", "layers", start=1)) == [1, 2, 3, 4]
    assert file.getvalue().splitlines() == [
        "Calibrating",
        "  Rounding: 2 of 5 layers, 01:00 left",
        "  Rounding: 4 of 5 layers, 00:13 left",
    ]
