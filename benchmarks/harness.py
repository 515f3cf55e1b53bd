"""Engines under lm-evaluation-harness beside its own `hf` model: each sample's result, and the time.

    python benchmarks/harness.py MODEL ARC_EASY GSM8K ENGINE... [--samples 100 8]

MODEL is a folder, such as artifacts/model. The two data files are JSON Lines: ARC-Easy with `query`, `choices` and
`gold`, and GSM8K with `question` and `answer`. The tasks are the harness's own, on those files, so the five examples
of GSM8K come from its test problems. `hf` runs in float32, at the first engine's batch size. Loading is not timed.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from pipeline.console import quiet_libraries

quiet_libraries()  # before `datasets` reads its settings

import lm_eval.tasks  # noqa: E402
from lm_eval.evaluator import evaluate  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks._yaml_loader import load_yaml  # noqa: E402

from pipeline import machine  # noqa: E402
from pipeline.engines.opening import open_engine  # noqa: E402
from pipeline.manifest import read_manifest  # noqa: E402
from pipeline.runtime.runner import BASE  # noqa: E402
from pipeline.tasks.answers import drawn  # noqa: E402
from pipeline.tasks.candidate import RunnerCandidate  # noqa: E402
from pipeline.tasks.harness_model import HarnessModel  # noqa: E402
from pipeline.text.tokenizer import Tokenizer  # noqa: E402

ARC_FIELDS = {"doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"}


def on_file(name: str, data: Path, **changes: Any) -> dict[str, Any]:
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / name)
    splits = {"training_split": None, "validation_split": None, "fewshot_split": "test"}
    local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {"test": str(data)}}}
    return config | splits | local | changes


def timed(model: Any, config: dict[str, Any], count: int) -> tuple[float, list[dict[str, Any]]]:
    loaded = lm_eval.tasks.TaskManager(include_defaults=False).load([config])
    ((name, task),) = loaded["tasks"].items()
    task.set_fewshot_seed(1234)
    start = time.perf_counter()
    results = evaluate(model, loaded, samples={name: drawn(len(task.eval_docs), count)}, bootstrap_iters=0)
    return time.perf_counter() - start, results["samples"][name][:count]


def agreement(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> str:
    pairs = list(zip(ours, theirs, strict=True))
    scores = sum(all(a[metric] == b[metric] for metric in a["metrics"]) for a, b in pairs)
    responses = [(x[0], y[0]) for a, b in pairs for x, y in zip(a["resps"], b["resps"], strict=True)]
    if isinstance(responses[0][0], str):
        detail = f"{sum(x == y for x, y in responses)} equal texts"
    else:
        detail = f"log-probabilities within {max(abs(x[0] - y[0]) for x, y in responses):.2g}"
    return f"{scores} of {len(pairs)} equal scores, {detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "arc_easy", "gsm8k"):
        parser.add_argument(name, type=Path)
    parser.add_argument("engines", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, nargs=2, default=(100, 8))
    arguments = parser.parse_args()
    configs = [
        on_file("arc/arc_easy.yaml", arguments.arc_easy, **ARC_FIELDS),
        on_file("gsm8k/gsm8k.yaml", arguments.gsm8k),
    ]
    batch_size = read_manifest(arguments.engines[0]).limits.max_batch_size
    hf = HFLM(str(arguments.model), dtype="float32", device="cpu", batch_size=batch_size)
    print(f"{machine.cpu()}, {machine.cores()} cores, batches of {batch_size}")
    for config, count in zip(configs, arguments.samples, strict=True):
        their_seconds, theirs = timed(hf, config, count)
        print(f"{config['task']}, hf: {their_seconds:.1f} s", flush=True)
        for folder in arguments.engines:
            with open_engine(folder) as runner:
                positions = read_manifest(folder).model.max_positions
                candidate = RunnerCandidate.of(runner, Tokenizer.read(folder), BASE, positions)
                seconds, ours = timed(HarnessModel(candidate, config["task"]), config, count)
            speed = f"{seconds:.1f} s, {their_seconds / seconds:.2f} times as fast"
            print(f"{config['task']}, {folder}: {speed}; {agreement(ours, theirs)}", flush=True)


if __name__ == "__main__":
    main()
