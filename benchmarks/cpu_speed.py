"""OpenVINO builds beside each other, and each beside OpenVINO GenAI on the same files and at the same precision.

    python benchmarks/cpu_speed.py MODEL [BUILD ...] [--rounds 7]

A BUILD is FORMAT[:OVERRIDE...]. The default is `int8` and `int4`, each plain and with every option that `doctor`
suggests for this processor. Each build is judged by the gate, on the short texts of `tolerances.py`. Then all take
turns, and ratios are medians over the rounds.
"""

import argparse
import contextlib
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from scratch import Scratch
from tolerances import SHORT, UNTIMED, overrides_of, report, run_stages

from pipeline import machine
from pipeline.console import quiet_libraries
from pipeline.engines.opening import open_engine
from pipeline.engines.openvino.engine import ENGINE as OPENVINO
from pipeline.evaluation.timing import Timer
from pipeline.manifest import read_manifest
from pipeline.settings import BenchmarkSettings
from pipeline.workspace import ENGINE

SHAPE = BenchmarkSettings(batch_size=1, prompt_tokens=128, new_tokens=64, repeats=1, baseline=False)


def suggested_builds() -> list[str]:
    options = ["", *(f":{one.override}" for one in OPENVINO.suggestions(machine.hardware("cpu")))]
    return [name + option for name in ("int8", "int4") for option in options]


@cache
def genai_pipeline(folder: Path) -> Any:
    import openvino_genai  # noqa: TID251

    return openvino_genai.LLMPipeline(folder, "CPU", **read_manifest(folder).details["properties"])


def genai_round(folder: Path, seed: int) -> tuple[float, float]:
    """Prefill and decode rates, by GenAI's own clock. Each round has a new prompt, since it caches prefixes."""
    import openvino

    ids = np.random.default_rng(seed).integers(1000, size=(1, SHAPE.prompt_tokens))
    answer = genai_pipeline(folder).generate(
        openvino.Tensor(ids), max_new_tokens=SHAPE.new_tokens, ignore_eos=True, do_sample=False
    )
    measured = answer.perf_metrics
    return 1000 * SHAPE.prompt_tokens / measured.get_ttft().mean, 1000 / measured.get_tpot().mean


@cache
def our_timer(folder: Path) -> Timer:
    return Timer(open_engine(folder), SHAPE)


def our_round(folder: Path, seed: int) -> tuple[float, float]:
    timer = our_timer(folder)
    timer.round()
    return SHAPE.prompt_tokens / timer.first_seconds[-1], timer.decode_rates[-1]


def print_rates(folders: dict[str, Path], rounds: int) -> None:
    """Each side has a new process, as it has when deployed."""
    spawn = get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as enginesmith, ProcessPoolExecutor(1, spawn) as genai:
        sides = ((enginesmith, our_round), (genai, genai_round))
        measured = [
            [[process.submit(run, folder, seed).result() for process, run in sides] for folder in folders.values()]
            for seed in range(rounds + 1)
        ]
    ours, theirs = np.array(measured[1:]).transpose(2, 1, 0, 3)  # [builds, rounds, 2], without GenAI's warm-up
    print(f"{machine.cpu()}, {machine.cores()} cores. Prefill, and then decode:")
    for name, own, other in zip(folders, ours, theirs, strict=True):
        rates, over_first, over_genai = (np.median(one, 0) for one in (own, own / ours[0], own / other))
        print(f"{name}: {rates.round()} tokens/s; {over_first.round(2)} of the first; {over_genai.round(2)} of GenAI")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id, or a folder by its absolute path")
    parser.add_argument("builds", nargs="*", default=suggested_builds())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    quiet_libraries()
    done: dict[str, Any] = {}
    folders = {}
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(Scratch(Path(root)).root):
        for number, build in enumerate(arguments.builds):
            run_stages([f"model.source={arguments.model}", *UNTIMED, *SHORT, *overrides_of(f"openvino:{build}")], done)
            report(build)
            folders[build] = shutil.copytree(ENGINE, Path(root, "built", str(number)))
            OPENVINO.export(folders[build], read_manifest(ENGINE))
        print_rates(folders, arguments.rounds)


if __name__ == "__main__":
    main()
