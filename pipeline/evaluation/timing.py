"""Prefill and decode rates of any Runner, and the ratio of two that were timed in turn."""

import re
import resource
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from pipeline.console import track
from pipeline.results import Rates
from pipeline.runtime.runner import BASE, Prompt, Runner, Sampling
from pipeline.settings import BenchmarkSettings

# Above this, the middle half of the rounds' ratios, over their median, leaves the first digit of a ratio in doubt.
_WIDEST_SPREAD = 0.2
# The share of their time that our threads may wait for a core. Under load, threads that meet at a barrier after every
# operation lose far more than their share, so the ratio is steady and wrong. A quiet machine measures under 0.03.
_MOST_WAITING = 0.1


class Round(NamedTuple):
    decode_rate: float
    ran: float  # seconds, summed over the threads of the process
    waited: float  # for a core


class Timer:
    """Times one runner, a round at a time, after a warm-up."""

    def __init__(self, runner: Runner, settings: BenchmarkSettings) -> None:
        self._runner = runner
        self._settings = settings
        ids = np.random.default_rng(0).integers(runner.vocab_size, size=(settings.batch_size, settings.prompt_tokens))
        adapter = 0 if runner.adapters else BASE  # what users get
        self._prompts = [Prompt(row, adapter) for row in ids.tolist()]
        self._sampling = Sampling(max_new_tokens=settings.new_tokens, ignore_end=True)
        self.first_seconds: list[float] = []
        self.decode_rates: list[float] = []
        runner.generate(self._prompts, replace(self._sampling, max_new_tokens=min(4, settings.new_tokens)))

    def round(self) -> Round:
        before = _scheduled_seconds()
        first, rest = _run(self._runner, self._prompts, self._sampling)
        self.first_seconds.append(first)
        self.decode_rates.append(self._settings.batch_size * (self._settings.new_tokens - 1) / rest)
        return Round(self.decode_rates[-1], *np.subtract(_scheduled_seconds(), before))

    def threads(self) -> int | None:
        return self._runner.threads

    def memory_mb(self) -> float:
        """The peak so far: of the accelerator, or else of this whole process."""
        return self._runner.memory_mb() or peak_memory_mb()

    def rates(self) -> Rates:
        tokens = self._settings.batch_size * self._settings.prompt_tokens
        prefill_rates = [tokens / seconds for seconds in self.first_seconds]
        return Rates(
            first_token_ms=round(1000 * median(self.first_seconds), 2),
            prefill_tokens_per_s=round(median(prefill_rates), 2),
            prefill_spread=_spread(prefill_rates),
            decode_tokens_per_s=round(median(self.decode_rates), 2),
            decode_spread=_spread(self.decode_rates),
        )


@dataclass(frozen=True)
class Ratio:
    """Of two decode rates. Where it would mislead there is no `value`, and a `note`."""

    value: float | None
    spread: float
    note: str | None


def time_runner(runner: Runner, settings: BenchmarkSettings) -> Rates:
    timer = Timer(runner, settings)
    for _ in track(range(settings.repeats), "Timing"):
        timer.round()
    return timer.rates()


def time_in_turn(engine: Timer, baseline: Timer, rounds: int) -> Ratio:
    pairs = [(engine.round(), baseline.round()) for _ in track(range(rounds), "Timing")]
    ran = sum(one.ran for pair in pairs for one in pair)
    waited = sum(one.waited for pair in pairs for one in pair)
    waiting = waited / (ran + waited) if waited > 0 else 0.0
    return median_ratio(np.array([own.decode_rate / other.decode_rate for own, other in pairs]), waiting)


def median_ratio(ratios: np.ndarray, waiting: float) -> Ratio:
    """`waiting` is the share of their time that the threads waited for a core."""
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    spread = round(float((high - low) / middle), 3)
    if waiting > _MOST_WAITING:
        return Ratio(None, spread, f"the machine was busy, and the threads waited for a core {waiting:.0%} of the time")
    if spread > _WIDEST_SPREAD:
        return Ratio(None, spread, f"the rounds disagree, with ratios from {ratios.min():.1f} to {ratios.max():.1f}")
    return Ratio(round(float(middle), 2), spread, None)


def _spread(values: list[float]) -> float:
    return round((max(values) - min(values)) / median(values), 3)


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
    end = time.perf_counter()
    first = max(arrivals.values())
    return first - start, end - first


def peak_memory_mb() -> float:
    """Of this process. On Linux `ru_maxrss` starts at the parent's figure, and `VmHWM` does not."""
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
