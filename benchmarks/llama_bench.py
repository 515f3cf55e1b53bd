"""Times Enginesmith's prefill and decoding beside llama-bench, on one GGUF file and one build of llama.cpp.

    python benchmarks/llama_bench.py artifacts/engine /path/to/llama-bench

llama-bench must load the libllama that llama-cpp-python compiled: build it from that package's source distribution
(vendor/llama.cpp). The two take turns, so that a change in the machine's load reaches both.
"""

import argparse
import json
import os
import random
import subprocess
import time
from pathlib import Path

import llama_cpp
import numpy as np

from pipeline import machine
from pipeline.engines.llama_cpp.engine import MODEL_FILE
from pipeline.engines.opening import open_engine
from pipeline.manifest import Manifest, read_manifest
from pipeline.runtime.runner import Prompt, Runner, Sampling

LIBRARIES = Path(llama_cpp.__file__).resolve().parent / "lib"
# The loader looks here before it looks at a program's own RUNPATH.
ENVIRONMENT = os.environ | {"LD_LIBRARY_PATH": str(LIBRARIES)}


def require_same_library(program: Path) -> None:
    listing = subprocess.run(["ldd", program], env=ENVIRONMENT, capture_output=True, text=True, check=False).stdout
    if f"{LIBRARIES}/libllama.so" not in listing:
        raise SystemExit(f"{program} does not load libllama from {LIBRARIES}, so the two rates cannot be compared.")


def their_rates(program: Path, engine: Path, manifest: Manifest, tokens: int, threads: int) -> list[float]:
    """Of a prompt of `tokens`, and of decoding as many."""
    cache = manifest.details["kv_cache_type"].lower()
    settings = {
        "-m": engine / MODEL_FILE,
        "-p": tokens,
        "-n": tokens,
        "-r": 1,
        "-t": threads,
        "-fa": "on" if manifest.details["flash_attention"] else "off",
        "-ctk": cache,
        "-ctv": cache,
        "-o": "json",
    }
    command = [program, *(str(part) for setting in settings.items() for part in setting)]
    return [test["avg_ts"] for test in json.loads(subprocess.check_output(command, env=ENVIRONMENT))]


def our_rates(runner: Runner, tokens: int) -> list[float]:
    """As llama-bench works: a random prompt, and steps from an empty cache. Ours also choose each token."""
    rates = []
    for ids, new in ((random.choices(range(runner.vocab_size), k=tokens), 1), ([0], tokens)):
        start = time.perf_counter()
        runner.generate([Prompt(ids)], Sampling(max_new_tokens=new, ignore_end=True))
        rates.append(tokens / (time.perf_counter() - start))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine_dir", type=Path)
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    program = args.llama_bench.resolve()
    manifest = read_manifest(args.engine_dir)
    if manifest.engine != "llama_cpp":
        parser.error(f"{args.engine_dir} was built with engine={manifest.engine}, not llama_cpp")
    require_same_library(program)
    with open_engine(args.engine_dir) as runner:
        our_rates(runner, args.tokens)
        rounds = [
            (
                our_rates(runner, args.tokens),
                their_rates(program, args.engine_dir, manifest, args.tokens, runner.threads),
            )
            for _ in range(args.rounds)
        ]
    print(f"{machine.cpu()}, {runner.threads} threads, {manifest.details['tensor_types']}")
    for work, (ours, theirs) in zip(("Prefill", "Decode"), np.array(rounds).T, strict=True):
        print(work)
        rows = {"Enginesmith, tokens/s": ours, "llama-bench, tokens/s": theirs, "Ratio": ours / theirs}
        for label, values in rows.items():
            print(f"  {label:22} {np.median(values):8.2f}  ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
