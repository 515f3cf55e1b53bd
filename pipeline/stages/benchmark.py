"""Speed, memory and size of the engine, timed in turn with transformers."""

from dataclasses import replace
from pathlib import Path

from pipeline.console import working
from pipeline.engines.opening import open_engine
from pipeline.errors import UnsupportedError
from pipeline.evaluation.timing import Timer, peak_memory_mb, time_in_turn
from pipeline.files import folder_files
from pipeline.results import Speed
from pipeline.runtime.runner import Runner
from pipeline.specs import BenchmarkSpec, Original
from pipeline.workspace import ENGINE, MODEL, SPEED, Workspace


def run(spec: BenchmarkSpec, workspace: Workspace) -> None:
    settings = spec.benchmark
    folder = workspace.path(ENGINE)
    with working("Timing the engine"), open_engine(folder, run_time=spec.run_time) as runner:
        engine = Timer(runner, settings)
        if spec.baseline:
            # Until transformers is loaded, the peak memory of this process is the engine's own.
            memory_mb = runner.memory_mb() or peak_memory_mb()
            baseline = Timer(_baseline(workspace.path(MODEL), spec.baseline, runner), settings)
            ratio = time_in_turn(engine, baseline, settings.repeats)
            speed = replace(
                _speed(spec, folder, runner, engine, memory_mb),
                baseline=baseline.rates(),
                speedup=ratio.value,
                speedup_spread=ratio.spread,
                speedup_note=ratio.note,
            )
        else:
            for _ in range(settings.repeats):
                engine.round()
            speed = _speed(spec, folder, runner, engine, runner.memory_mb() or peak_memory_mb())
            if spec.baseline_too_large:
                speed = replace(speed, speedup_note="it does not fit in memory beside the engine, and is left out")
    speed.write(workspace.path(SPEED))


def _speed(spec: BenchmarkSpec, folder: Path, runner: Runner, timer: Timer, memory_mb: float) -> Speed:
    size = sum(path.stat().st_size for path in folder_files(folder).values())
    return Speed(
        **vars(timer.rates()),
        threads=runner.threads,
        peak_memory_mb=round(memory_mb, 1),
        engine_mb=round(size / 1e6, 2),
        hardware=spec.machine,
    )


def _baseline(folder: Path, original: Original, engine: Runner) -> Runner:
    import torch

    from pipeline.models.loading import load_model
    from pipeline.runtime.original import OriginalRunner

    if engine.threads:
        torch.set_num_threads(engine.threads)
    try:
        model = load_model(folder, original.dtype, original.device, trust_remote_code=original.trust_remote_code)
    except torch.OutOfMemoryError as error:
        raise UnsupportedError(
            "The original model does not fit on the GPU beside the engine, so the two cannot be timed in turn.",
            "Set benchmark.baseline=false.",
        ) from error
    return OriginalRunner(model, engine.end_ids, engine.limits)
