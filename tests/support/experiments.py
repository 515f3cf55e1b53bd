"""Made-up experiments, for the tests of ranking and of its tables."""

from pipeline.reporting.ranking import Results, Run

PARAMS = {"model.source": "m", "quantize.format": "int8", "engine.name": "openvino", "benchmark.batch_size": 1}


def run(name, kl, speed, size, passed=True, hardware="CPU A", params=()):
    results = Results(
        passed=passed,
        reasons=[],
        kl=kl,
        top1=kl and 1 - kl,
        decode_tokens_per_s=speed,
        prefill_tokens_per_s=speed,
        engine_mb=size,
        peak_memory_mb=size,
        hardware=hardware,
    )
    status = "passed" if passed else "failed"
    return Run(name=name, apply=f"dvc exp apply {name}", params=PARAMS | dict(params), results=results, status=status)
