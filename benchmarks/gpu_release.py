"""The decode rates of `engine=aoti` beside those of an earlier release, at Phi-3-mini's shape.

    python benchmarks/gpu_release.py ../rates CHECKOUT

The folder must not exist, and needs 80 GB. The weights are random. CHECKOUT holds the earlier release, which builds its
own FP8 and bfloat16 engines. They keep their kernels, and run under this code's runner. All the engines take turns.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from gpu_speed import COMMON, NEW, PROMPT, bytes_read, copy_rate, random_phi3
from gpu_workspace import print_table
from turns import timed_in_turns

from pipeline.console import quiet_libraries
from pipeline.settings import BenchmarkSettings
from pipeline.workspace import ENGINE

ROUNDS = 7
FORMATS = {"fp8": {"quantize.kv_cache": "fp8"}, "int4": {}, "none": {}}
EARLIER = ("fp8", "none")
BUILD = """
import json, pathlib, sys
from gpu_workspace import Workspace
Workspace(pathlib.Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])).repro("build")
"""


def build(checkout: Path, quantize: str, folder: Path) -> Path:
    """Returns the engine. It has a folder to itself, in which the earlier release keeps its DVC cache."""
    folder.mkdir()
    for name in ("model", "evaluate.jsonl", "quantize.calib.jsonl"):
        (folder / name).symlink_to(folder.parent / name)
    settings = json.dumps(COMMON | FORMATS[quantize])
    command = [sys.executable, "-c", BUILD, folder / "project", quantize, settings]
    subprocess.run(command, cwd=checkout / "benchmarks", check=True)
    print("Built", folder.name, flush=True)
    return folder / "project" / ENGINE


def rates_in_turns(engines: dict[str, Path]) -> dict[str, list[float]]:
    settings = BenchmarkSettings(batch_size=1, prompt_tokens=PROMPT, new_tokens=NEW, repeats=ROUNDS, baseline=False)
    timers = timed_in_turns(engines.values(), settings, verify=False)
    return {name: timer.decode_rates for name, timer in zip(engines, timers, strict=True)}


def report(engines: dict[str, Path], copy: float) -> None:
    rounds = rates_in_turns(engines)
    rows = []
    for name, rates in rounds.items():
        share = median(rates) * bytes_read(engines[name]) / copy
        row = {"": name, "decode/s": round(median(rates)), "of copy rate": f"{share:.1%}"}
        for other in (other for other in rounds if other.startswith("earlier")):
            ratios = (ours / theirs for ours, theirs in zip(rates, rounds[other], strict=True))
            row[f"over {other}"] = f"{median(ratios):.3f}"
        rows.append(row)
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("checkout", type=lambda name: Path(name).resolve())
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    quiet_libraries()
    copy = copy_rate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy rate {copy / 1e12:.2f} TB/s", flush=True)
    random_phi3(arguments.folder, arguments.layers)
    builds = {name: (Path(__file__).resolve().parent.parent, name) for name in arguments.formats}
    builds |= {f"earlier-{name}": (arguments.checkout, name) for name in arguments.formats if name in EARLIER}
    with ThreadPoolExecutor(len(builds)) as pool:
        jobs = {name: pool.submit(build, *source, arguments.folder / name) for name, source in builds.items()}
    report({name: job.result() for name, job in jobs.items()}, copy)


if __name__ == "__main__":
    main()
