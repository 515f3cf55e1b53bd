"""`quantize=auto` beside llama.cpp's own types with an importance matrix, on the same calibration text.

    python benchmarks/budget.py MODEL [--types Q4_K_M ...] [--mb 94 ...] [--text FILE] [-S OVERRIDE ...] [--plot FILE]

It builds each type, and then `auto` within the size of each, and within each further size. Every build is judged by the
gate, without far positions. `--text` scores each on that text as well. The decode rates are medians of rounds in which
all the engines take turns.
"""

import argparse
import contextlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from scratch import Scratch
from tolerances import QUICK, UNTIMED, run_stages
from turns import timed_in_turns

from pipeline.console import quiet_libraries
from pipeline.manifest import read_manifest
from pipeline.reporting.charts import Axis
from pipeline.results import Quality, Speed, Verdict
from pipeline.settings import BenchmarkSettings
from pipeline.workspace import ENGINE, QUALITY, SPEED, VERDICT

ROUNDS = 5
NEW_TOKENS = 48


@dataclass(frozen=True)
class Build:
    name: str
    mb: float
    kl: float
    folder: Path

    @property
    def ours(self) -> bool:
        return self.name.startswith("auto")


def build(name: str, overrides: list[str], text: Path | None, done: dict[str, Any]) -> Build:
    start = perf_counter()
    run_stages(overrides, done)
    quality, verdict = Quality.read(QUALITY), Verdict.read(VERDICT)
    total = quality.total
    made = Build(name, Speed.read(SPEED).engine_mb, total.kl, shutil.copytree(ENGINE, Path("built", name)))
    search = read_manifest(ENGINE).search
    line = (
        f"{name}: {made.mb} MB, total.kl {total.kl:.3g} ({total.kl_low:.3g} to {total.kl_high:.3g}), "
        f"top-1 {total.top1:.3f}, quantization.kl {quality.quantization.kl:.3g}"
        + (f", estimated as {search.chosen.kl}" if search else "")
        + f"; {'passed' if verdict.passed else verdict.reasons}; {perf_counter() - start:.0f} s"
    )
    if text:
        run_stages([*overrides, f"evaluate.source={text}"], done)
        line += f"; on {text.name} {Quality.read(QUALITY).total.kl:.3g}"
    print(line, flush=True)
    return made


def print_decode_rates(builds: list[Build]) -> None:
    settings = BenchmarkSettings(batch_size=1, prompt_tokens=16, new_tokens=NEW_TOKENS, repeats=ROUNDS, baseline=False)
    timers = timed_in_turns((one.folder for one in builds), settings)
    for one, timer in zip(builds, timers, strict=True):
        print(f"{one.name}: {timer.rates().decode_tokens_per_s:.0f} tokens/s")


def plot(builds: list[Build], path: Path) -> None:
    sizes = Axis.around("size (MB)", [one.mb for one in builds])
    losses = Axis.decades("KL from the original (nats)", [one.kl for one in builds])

    def x(mb: float) -> int:
        return round(70 + 580 * sizes.place(mb))

    def y(kl: float) -> int:
        return round(275 - 260 * losses.place(kl))

    parts = ['<rect width="680" height="320" fill="#fff"/>']
    for tick in losses.ticks:
        parts.append(f'<path d="M70 {y(tick)}H650" stroke="#dfe3ea"/>')
        parts.append(f'<text x="64" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{x(tick)}" y="294" text-anchor="middle">{tick:g}</text>' for tick in sizes.ticks]
    parts.append(f'<text x="360" y="314" text-anchor="middle">{sizes.label}</text>')
    parts.append(f'<text transform="translate(16 145) rotate(-90)" text-anchor="middle">{losses.label}</text>')
    points = " ".join(f"{x(one.mb)},{y(one.kl)}" for one in sorted(builds, key=lambda one: one.mb) if one.ours)
    parts.append(f'<polyline points="{points}" fill="none" stroke="#2a66c9" stroke-width="2"/>')
    for one in builds:
        parts.append(f'<circle cx="{x(one.mb)}" cy="{y(one.kl)}" r="4" fill="{"#2a66c9" if one.ours else "#c96a12"}"/>')
        if not one.ours:
            parts.append(f'<text x="{x(one.mb) + 8}" y="{y(one.kl) - 4}" fill="#c96a12">{one.name}</text>')
    parts.append('<text x="650" y="36" text-anchor="end" fill="#c96a12">llama.cpp, with an importance matrix</text>')
    parts.append('<text x="650" y="54" text-anchor="end" fill="#2a66c9">quantize=auto</text>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 320" font-family="sans-serif" font-size="13">'
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id, or a folder by its absolute path")
    parser.add_argument("--types", nargs="*", default=["Q4_K_M"])
    parser.add_argument("--mb", nargs="*", type=float, default=[])
    parser.add_argument("--text", type=lambda name: Path(name).resolve())
    parser.add_argument("-S", dest="overrides", action="append", default=[])
    parser.add_argument("--plot", type=lambda name: Path(name).resolve())
    arguments = parser.parse_args()
    quiet_libraries()
    common = [f"model.source={arguments.model}", "engine=llama_cpp", *UNTIMED, *QUICK, *arguments.overrides]
    done: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(Scratch(Path(root)).root):
        builds = [
            build(name, [*common, "quantize=none", f"engine.gguf_type={name}"], arguments.text, done)
            for name in arguments.types
        ]
        for mb in sorted({*arguments.mb, *(one.mb for one in builds)}):
            builds.append(
                build(f"auto {mb:g}", [*common, "quantize=auto", f"quantize.max_mb={mb}"], arguments.text, done)
            )
        print_decode_rates(builds)
    if arguments.plot:
        plot(builds, arguments.plot)


if __name__ == "__main__":
    main()
