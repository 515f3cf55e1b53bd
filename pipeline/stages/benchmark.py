"""Speed, memory and size of the engine, timed in turn with transformers."""

from typing import Any

from pipeline.console import working
from pipeline.engines.opening import open_engine
from pipeline.errors import UnsupportedError
from pipeline.evaluation.timing import Timer, peak_memory_mb, time_in_turn
from pipeline.files import folder_files, write_json
from pipeline.runtime.runner import Runner
from pipeline.specs import BenchmarkSpec
from pipeline.workspace import ENGINE, MODEL, SPEED, read_spec


def run() -> None:
    spec = read_spec("benchmark", BenchmarkSpec)
    settings = spec.benchmark
    speed: dict[str, Any]
    with working("Timing the engine"), open_engine(ENGINE) as runner:
        engine = Timer(runner, settings)
        if settings.baseline:
            # Until transformers is loaded, the peak memory of this process is the engine's own.
            memory_mb = runner.memory_mb() or peak_memory_mb()
            speed = time_in_turn(engine, Timer(_baseline(spec, runner), settings), settings.repeats)
        else:
            for _ in range(settings.repeats):
                engine.round()
            memory_mb = runner.memory_mb() or peak_memory_mb()
            speed = dict(engine.summary())
        speed["threads"] = runner.threads
    speed["peak_memory_mb"] = round(memory_mb, 1)
    speed["engine_mb"] = round(sum(path.stat().st_size for path in folder_files(ENGINE).values()) / 1e6, 2)
    speed["hardware"] = f"{spec.hardware['name']}, {spec.hardware['cores']} cores"
    write_json(SPEED, speed)


def _baseline(spec: BenchmarkSpec, engine: Runner) -> Runner:
    import torch

    from pipeline.models.loading import load_model
    from pipeline.runtime.original import OriginalRunner

    if engine.threads:
        torch.set_num_threads(engine.threads)
    dtype = "float32" if spec.device == "cpu" else "bfloat16"
    try:
        model = load_model(MODEL, dtype, spec.device, trust_remote_code=spec.trust_remote_code)
    except torch.OutOfMemoryError as error:
        raise UnsupportedError(
            "The original model does not fit on the GPU beside the engine, so the two cannot be timed in turn.",
            "Set benchmark.baseline=false.",
        ) from error
    return OriginalRunner(model, engine.end_ids, engine.limits)
