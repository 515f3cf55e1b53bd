"""The speed of `engine=aoti` beside transformers and the card's copy rate, at Phi-3-mini's shape.

    python benchmarks/gpu_speed.py ../speed

The folder must not exist, and needs 50 GB. The weights are random. The formats are built side by side, while
transformers compiles. Then each is timed alone.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from gpu_workspace import Workspace, prepare_text, print_table
from transformers import AutoModelForCausalLM, Phi3Config

from pipeline.console import quiet_libraries
from pipeline.engines.aoti.plan import ENTRY_FILE, Programs
from pipeline.engines.opening import open_engine
from pipeline.evaluation.timing import time_runner
from pipeline.manifest import read_manifest
from pipeline.settings import BenchmarkSettings

PROMPT = 128
NEW = 256
BATCH = 8
COMMON = {"engine.max_seq_len": 2048, "engine.max_batch_size": BATCH, "engine.max_beam_width": 1}
COMMON |= {"golden.cases": [[1, 1], [2, 1]], "benchmark.baseline": False}
FP8 = {"quantize.kv_cache": "fp8"}


def copy_rate() -> float:
    """Bytes read and written per second."""
    source = torch.randn(1 << 30, device="cuda")
    target = torch.empty_like(source)
    times = []
    for _ in range(20):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return 2 * source.nbytes / median(times)


def generate(model: Any, new: int, **options: Any) -> float:
    """Seconds for one prompt under transformers."""
    ids = torch.randint(3, 1000, (1, PROMPT), device="cuda")
    start = time.perf_counter()
    lengths = {"max_new_tokens": new, "eos_token_id": None}
    assert model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **options).cpu().shape[1] == PROMPT + new
    return time.perf_counter() - start


def time_transformers(model: Any, repeats: int, new: int = NEW, **options: Any) -> dict[str, float]:
    """As for the engine, the time to the first token does not count as decoding."""
    generate(model, new, **options)  # at full length, since kernels may be chosen for each new length
    first = median(generate(model, 1, **options) for _ in range(3))
    whole = median(generate(model, new, **options) for _ in range(repeats))
    return {"decode_tokens_per_s": (new - 1) / (whole - first), "prefill_tokens_per_s": PROMPT / first}


def random_phi3(folder: Path, layers: int) -> Any:
    """It is also saved in `folder`, with a tokenizer and texts."""
    prepare_text(folder, 8, 4096)
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = Phi3Config(num_hidden_layers=layers, eos_token_id=2, pad_token_id=2)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder / "model", max_shard_size="1GB")  # DVC hashes files side by side
    return model


def bytes_read(engine: Path) -> int:
    """In a decode step, which reads only one row of the embedding."""
    return sum(path.stat().st_size for path in engine.glob("weights/*") if path != engine / ENTRY_FILE)


def time_engine(folder: Path) -> dict[str, Any]:
    setup = Programs.parse(read_manifest(folder).details).setup
    sizes = [path.stat().st_size for path in folder.glob("weights/*")]
    cache = (len(sizes) - 2) * torch.Size(setup.cache_shape).numel() * setup.cache_type.itemsize
    settings = partial(BenchmarkSettings, prompt_tokens=PROMPT, new_tokens=NEW, repeats=3, baseline=False)
    with open_engine(folder, verify=False) as runner:
        return time_runner(runner, settings(batch_size=1)).plain() | {
            "batched": time_runner(runner, settings(batch_size=BATCH)).decode_tokens_per_s,
            "long": time_runner(runner, settings(batch_size=1, prompt_tokens=2048 - NEW)).plain(),
            "peak": torch.cuda.max_memory_reserved(),
            "held": sum(sizes) + cache,
            "read": bytes_read(folder),
        }


def row(name: str, found: dict[str, Any], compiled: float, copy: float) -> dict[str, Any]:
    rate = found["decode_tokens_per_s"]
    cells = {
        "": name,
        "decode/s": round(rate),
        "over compiled": f"{rate / compiled:.2f}",
        "of copy rate": f"{rate * found['read'] / copy:.1%}",
        "prefill/s": round(found["prefill_tokens_per_s"]),
    }
    if "peak" not in found:
        return cells
    return cells | {
        f"decode/s, batch {BATCH}": round(found["batched"]),
        "decode/s, long": round(found["long"]["decode_tokens_per_s"]),
        "prefill/s, long": round(found["long"]["prefill_tokens_per_s"]),
        "peak GB": f"{found['peak'] / 1e9:.2f}",
        "over weights + cache": f"{found['peak'] / found['held']:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--formats", nargs="*", default=["none", "int4"], help="besides fp8")
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    quiet_libraries()
    folder = arguments.folder.resolve()
    copy = copy_rate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy rate {copy / 1e12:.2f} TB/s", flush=True)
    model = random_phi3(folder, arguments.layers)

    fp8 = Workspace(folder / "fp8", "fp8", COMMON | FP8)
    others = [Workspace(folder / name, name, COMMON) for name in arguments.formats]
    # A cache no longer than the run needs is the fastest that transformers can have: it attends to all of it.
    static = {"cache_implementation": "static", "max_cache_len": PROMPT + NEW}
    fp8.repro("download")
    for other in others:
        other.start_from(fp8)
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(workspace.repro, "build") for workspace in (fp8, *others)]
        generate(model, NEW, **static)
        for job in jobs:
            job.result()

    read = {"read": sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes}
    results = {"transformers, compiled": time_transformers(model, 3, **static) | read}
    results["transformers, eager"] = time_transformers(model, 1) | read
    # A process for each engine, so that its peak memory is its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for workspace in (fp8, *others):
            results[workspace.root.name] = processes.submit(time_engine, workspace.root / "artifacts/engine").result()
    compiled = results["transformers, compiled"]["decode_tokens_per_s"]
    print_table([row(name, found, compiled, copy) for name, found in results.items()])


if __name__ == "__main__":
    main()
