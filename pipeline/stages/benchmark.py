"""Speed, memory and size of the engine, timed in turn with transformers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.console import working
from pipeline.engines.opening import open_engine, running_manifest
from pipeline.errors import UnsupportedError
from pipeline.evaluation.timing import Timer, time_in_turn
from pipeline.files import folder_files
from pipeline.manifest import Manifest
from pipeline.results import Speed
from pipeline.runtime.runner import Runner
from pipeline.specs import BenchmarkSpec, Original
from pipeline.stages.apart import apart
from pipeline.workspace import ENGINE, MODEL, SPEED, Workspace


def run(spec: BenchmarkSpec, workspace: Workspace) -> None:
    settings = spec.benchmark
    folder = workspace.path(ENGINE)
    opening = partial(_engine_timer, folder, spec)
    # The peak memory of a process is the engine's own only until torch and transformers are loaded beside it.
    with working("Timing the engine"), apart(opening) if "torch" in sys.modules else opening() as engine:
        if spec.baseline:
            memory_mb = engine.memory_mb()
            manifest = running_manifest(folder, spec.run_time)
            baseline = Timer(_baseline(workspace.path(MODEL), spec.baseline, manifest, engine.threads()), settings)
            ratio = time_in_turn(engine, baseline, settings.repeats)
            speed = replace(
                _speed(spec, folder, engine, memory_mb),
                baseline=baseline.rates(),
                speedup=ratio.value,
                speedup_spread=ratio.spread,
                speedup_note=ratio.note,
            )
        else:
            for _ in range(settings.repeats):
                engine.round()
            speed = _speed(spec, folder, engine, engine.memory_mb())
            if spec.baseline_too_large:
                speed = replace(speed, speedup_note="it does not fit in memory beside the engine, and is left out")
    speed.write(workspace.path(SPEED))


@contextmanager
def _engine_timer(folder: Path, spec: BenchmarkSpec) -> Iterator[Timer]:
    with open_engine(folder, run_time=spec.run_time) as runner:
        yield Timer(runner, spec.benchmark)


def _speed(spec: BenchmarkSpec, folder: Path, timer: Timer, memory_mb: float) -> Speed:
    size = sum(path.stat().st_size for path in folder_files(folder).values())
    return Speed(
        **vars(timer.rates()),
        threads=timer.threads(),
        peak_memory_mb=round(memory_mb, 1),
        engine_mb=round(size / 1e6, 2),
        hardware=spec.machine,
    )


def _baseline(folder: Path, original: Original, manifest: Manifest, threads: int | None) -> Runner:
    import torch

    from pipeline.models.loading import load_model
    from pipeline.runtime.original import OriginalRunner

    if threads:
        torch.set_num_threads(threads)
    try:
        model = load_model(folder, original.dtype, original.device, trust_remote_code=original.trust_remote_code)
    except torch.OutOfMemoryError as error:
        raise UnsupportedError(
            "The original model does not fit on the GPU beside the engine, so the two cannot be timed in turn.",
            "Set benchmark.baseline=false.",
        ) from error
    return OriginalRunner(model, manifest.end_ids, manifest.limits)
