"""Prefill and decode rates of any Runner, measured apart, after a warm-up."""

import re
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from pipeline.config import BenchmarkSettings
from pipeline.console import track
from pipeline.runtime.runner import Prompt, Runner, Sampling


def time_runner(runner: Runner, settings: BenchmarkSettings) -> dict[str, float]:
    """Medians over the repeats. Rates count all rows of the batch; a spread is (largest - smallest) / median."""
    ids = np.random.default_rng(0).integers(runner.vocab_size, size=(settings.batch_size, settings.prompt_tokens))
    prompts = [Prompt(row) for row in ids.tolist()]
    sampling = Sampling(max_new_tokens=settings.new_tokens, ignore_end=True)
    runner.generate(prompts, replace(sampling, max_new_tokens=min(4, settings.new_tokens)))
    firsts, rests = zip(
        *(_run(runner, prompts, sampling) for _ in track(range(settings.repeats), "Timing")), strict=True
    )
    rates = {
        "decode": [settings.batch_size * (settings.new_tokens - 1) / seconds for seconds in rests],
        "prefill": [ids.size / seconds for seconds in firsts],
    }
    return {
        "first_token_ms": round(1000 * median(firsts), 2),
        **{f"{phase}_tokens_per_s": round(median(values), 2) for phase, values in rates.items()},
        **{
            f"{phase}_spread": round((max(values) - min(values)) / median(values), 3) for phase, values in rates.items()
        },
    }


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
