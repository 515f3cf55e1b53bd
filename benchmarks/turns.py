"""Times engines in alternating rounds, so that a change in the machine's load reaches them all."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from pipeline.engines.opening import open_engine
from pipeline.evaluation.timing import Timer
from pipeline.settings import BenchmarkSettings


def timed_in_turns(engines: Iterable[Path], settings: BenchmarkSettings, *, verify: bool = True) -> list[Timer]:
    """Each engine's timer, after `settings.repeats` rounds."""
    with contextlib.ExitStack() as stack:
        timers = [Timer(stack.enter_context(open_engine(folder, verify=verify)), settings) for folder in engines]
        for timer in timers * settings.repeats:
            timer.round()
    return timers
