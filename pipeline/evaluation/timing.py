"""Prefill and decode rates of any Runner, and the ratio of two that were timed in turn."""

import re
import resource
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from pipeline.console import track
from pipeline.runtime.runner import Prompt, Runner, Sampling
from pipeline.settings import BenchmarkSettings

# Above this, the middle half of the rounds' ratios, over their median, leaves the first digit of a ratio in doubt.
_WIDEST_SPREAD = 0.2
# The share of their time that our threads may wait for a core. Under load, threads that meet at a barrier after every
# operation lose far more than their share, so the ratio is steady and wrong. A quiet machine measures under 0.03.
_MOST_WAITING = 0.1


class Timer:
    """Times one runner, a round at a time, after a warm-up."""

    def __init__(self, runner: Runner, settings: BenchmarkSettings) -> None:
        self._runner = runner
        self._settings = settings
        ids = np.random.default_rng(0).integers(runner.vocab_size, size=(settings.batch_size, settings.prompt_tokens))
        self._prompts = [Prompt(row) for row in ids.tolist()]
        self._sampling = Sampling(max_new_tokens=settings.new_tokens, ignore_end=True)
        self.first_seconds: list[float] = []
        self.decode_rates: list[float] = []
        runner.generate(self._prompts, replace(self._sampling, max_new_tokens=min(4, settings.new_tokens)))

    def round(self) -> None:
        first, rest = _run(self._runner, self._prompts, self._sampling)
        self.first_seconds.append(first)
        self.decode_rates.append(self._settings.batch_size * (self._settings.new_tokens - 1) / rest)

    def summary(self) -> dict[str, float]:
        """Medians over the rounds. Rates count all rows of the batch; a spread is (largest - smallest) / median."""
        tokens = self._settings.batch_size * self._settings.prompt_tokens
        rates = {"decode": self.decode_rates, "prefill": [tokens / seconds for seconds in self.first_seconds]}
        figures = {"first_token_ms": round(1000 * median(self.first_seconds), 2)}
        for phase, values in rates.items():
            figures[f"{phase}_tokens_per_s"] = round(median(values), 2)
            figures[f"{phase}_spread"] = round((max(values) - min(values)) / median(values), 3)
        return figures


def time_runner(runner: Runner, settings: BenchmarkSettings) -> dict[str, float]:
    timer = Timer(runner, settings)
    for _ in track(range(settings.repeats), "Timing"):
        timer.round()
    return timer.summary()


def time_in_turn(engine: Timer, baseline: Timer, rounds: int) -> dict[str, Any]:
    """`speedup` is the median of the rounds' ratios. Where that would mislead it is None, with a note."""
    running, waiting = _scheduled_seconds()
    for _ in track(range(rounds), "Timing"):
        engine.round()
        baseline.round()
    ran, waited = np.subtract(_scheduled_seconds(), (running, waiting))
    ratios = np.divide(engine.decode_rates, baseline.decode_rates)
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    spread = (high - low) / middle
    note = None
    if waited > _MOST_WAITING * (ran + waited):
        note = f"the machine was busy, and the threads waited for a core {waited / (ran + waited):.0%} of the time"
    elif spread > _WIDEST_SPREAD:
        note = f"the rounds disagree, with ratios from {ratios.min():.1f} to {ratios.max():.1f}"
    return engine.summary() | {
        "baseline": baseline.summary(),
        "speedup": None if note else round(float(middle), 2),
        "speedup_spread": round(float(spread), 3),
        "speedup_note": note,
    }


def _scheduled_seconds() -> tuple[float, float]:
    """How long this process's threads have run, and have waited for a core. Zeros where Linux does not tell."""
    totals = np.zeros(2)
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # a thread may have ended
            totals += [int(field) / 1e9 for field in path.read_text().split()[:2]]
    return totals[0], totals[1]


def _run(runner: Runner, prompts: list[Prompt], sampling: Sampling) -> tuple[float, float]:
    """Seconds until every prompt has its first token, and from then to the end."""
    arrivals: dict[int, float] = {}

    def note(row: int, _: list[int]) -> None:
        arrivals.setdefault(row, time.perf_counter())

    start = time.perf_counter()
    runner.generate(prompts, sampling, note)
    end, first = time.perf_counter(), max(arrivals.values())
    return first - start, end - first


def peak_memory_mb() -> float:
    """Of this process. On Linux `ru_maxrss` starts at the parent's figure, and `VmHWM` does not."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
