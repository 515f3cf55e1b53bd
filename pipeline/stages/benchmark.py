"""Speed, memory and size of the engine, and then the same rates for transformers."""

from typing import Any

from pipeline.console import working
from pipeline.engines.opening import open_engine
from pipeline.evaluation.timing import peak_memory_mb, time_runner
from pipeline.files import folder_files, write_json
from pipeline.manifest import read_manifest
from pipeline.specs import BenchmarkSpec
from pipeline.stages.workspace import ENGINE, MODEL, SPEED, read_spec


def run() -> None:
    spec = read_spec("benchmark", BenchmarkSpec)
    # The engine goes first, so that the peak memory of this process is its own.
    with working("Timing the engine"), open_engine(ENGINE) as runner:
        speed: dict[str, Any] = time_runner(runner, spec.benchmark)
        speed["peak_memory_mb"] = round(runner.memory_mb() or peak_memory_mb(), 1)
    speed["engine_mb"] = round(sum(path.stat().st_size for path in folder_files(ENGINE).values()) / 1e6, 2)
    speed["hardware"] = f"{spec.hardware['name']}, {spec.hardware['cores']} cores"
    if spec.benchmark.baseline:
        with working("Timing transformers"):
            speed["baseline"] = _baseline(spec)
        speed["speedup"] = round(speed["decode_tokens_per_s"] / speed["baseline"]["decode_tokens_per_s"], 2)
    write_json(SPEED, speed)


def _baseline(spec: BenchmarkSpec) -> dict[str, float]:
    from pipeline.models.loading import load_model
    from pipeline.runtime.original import OriginalRunner

    manifest, dtype = read_manifest(ENGINE), "float32" if spec.device == "cpu" else "bfloat16"
    model = load_model(MODEL, dtype, spec.device, trust_remote_code=spec.trust_remote_code)
    return time_runner(OriginalRunner(model, manifest.end_ids, manifest.limits), spec.benchmark)
