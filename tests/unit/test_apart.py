"""An object in a process of its own, as `benchmark` keeps its engine."""

import os
import signal
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import pytest

from pipeline.errors import EnginesmithError, InputError
from pipeline.evaluation.timing import peak_memory_mb
from pipeline.stages.apart import apart


class Held:
    pid = staticmethod(os.getpid)
    peak = staticmethod(peak_memory_mb)

    def refuse(self):
        raise InputError("No.", "Ask again.")

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def opening(closed):
    closed.write_text("no")
    try:
        yield Held()
    finally:
        closed.write_text("yes")


def test_its_memory_is_its_own_and_it_is_closed_and_gone_afterwards(tmp_path):
    ballast = np.ones(300_000_000, np.uint8)
    with apart(partial(opening, tmp_path / "closed")) as held:
        pid = held.pid()
        assert held.peak() < ballast.nbytes / 1e6 < peak_memory_mb()
    assert (tmp_path / "closed").read_text() == "yes"
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(("method", "message"), [("refuse", "No.\n  Ask again."), ("crash", "killed, or crashed")])
def test_an_error_or_a_crash_reaches_the_caller(tmp_path, method, message):
    with pytest.raises(EnginesmithError, match=message), apart(partial(opening, tmp_path / "closed")) as held:
        getattr(held, method)()


def test_so_does_a_failure_to_open(tmp_path):
    with pytest.raises(FileNotFoundError), apart(partial(opening, tmp_path / "missing/closed")):
        pass
