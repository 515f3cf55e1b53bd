"""How much of each of the gate's limits a sound build uses. The limits in the code rest on this.

    python benchmarks/tolerances.py MODEL [BUILD ...] [-S OVERRIDE ...] [--json FILE]

A BUILD is ENGINE:FORMAT[:OVERRIDE...], where llama.cpp's FORMAT may be one of its own types. The default is all that
run on a CPU. For each it prints the mean KLs, and the largest share of a limit for each kind of measure. A share
above 1 fails. The texts are shorter than the defaults; see SHORT.
"""

import argparse
import contextlib
import importlib
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, get_args
from unittest import mock

from scratch import Scratch

from pipeline import specs
from pipeline.console import quiet_libraries
from pipeline.engines.llama_cpp.engine import GgufType
from pipeline.evaluation.verdict import finding_limit
from pipeline.files import folder_files, sha256
from pipeline.graph import CACHED
from pipeline.planning.composition import compose_params, dump_yaml
from pipeline.results import Quality, Verdict
from pipeline.stages import configure
from pipeline.workspace import CONF, PARAMS, QUALITY, UNNAMED, VERDICT

FORMATS = ("none", "int8", "int4", "int4_awq", "int4_gptq", "auto")
BUILDS = [
    *(f"{engine}:{name}" for name in FORMATS for engine in ("openvino", "aoti", "llama_cpp")),
    "aoti:fp8",
    *(f"llama_cpp:{name}" for name in get_args(GgufType)),
]
UNTIMED = ("benchmark.baseline=false", "benchmark.repeats=1", "benchmark.prompt_tokens=2", "benchmark.new_tokens=2")
SHORT = ("evaluate.size=2", "evaluate.far_length=512", "golden.max_new_tokens=8", "quantize.calib.size=8")
QUICK = ("evaluate.far_length=0", "golden.cases=[[1,1]]", "golden.chat_template=false", "golden.max_new_tokens=2")


def overrides_of(build: str) -> list[str]:
    engine, name, *more = build.split(":")
    if name in get_args(GgufType):
        return [f"engine={engine}", "quantize=none", f"engine.gguf_type={name}", *more]
    return [f"engine={engine}", f"quantize={name}", *more]


def run_stages(overrides: list[str], done: dict[str, Any]) -> None:
    """In this process, which spares each stage the imports. `done` has the key with which each stage last ran."""
    PARAMS.write_text(dump_yaml(compose_params(CONF, overrides)[0]))
    with mock.patch.dict("os.environ", DVC_EXP_NAME="benchmark"):
        configure.run()
    for name, stage in CACHED.items():
        spec = getattr(specs, stage.spec).read(name)
        files = (file for path in stage.reads for file in (folder_files(path).values() if path.is_dir() else [path]))
        key = spec, {file: digest(file, file.stat().st_mtime_ns) for file in files}
        if done.get(name) != key:
            importlib.import_module(f"pipeline.stages.{name}").run(spec, UNNAMED)
            done[name] = key


@cache
def digest(path: Path, _modified: int) -> str:
    return sha256(path)


def report(build: str) -> dict[str, Any]:
    quality = Quality.read(QUALITY)
    verdict = Verdict.read(VERDICT)
    limits = specs.ReportSpec.read("report").thresholds
    used: dict[str, float] = {}
    for finding in quality.findings:
        if limit := finding_limit(finding, limits):
            used[finding.measure] = max(used.get(finding.measure, 0.0), finding.value / limit)
    print(
        f"{build}: {'passed' if verdict.passed else verdict.reasons}; "
        f"total.kl {quality.total.kl:.2g} of {limits.max_total_kl}, top-1 {quality.total.top1:.3f}, "
        f"engine.kl {quality.engine.kl:.2g} of {limits.max_engine_kl}; "
        + ", ".join(f"{measure} {share:.2f}" for measure, share in used.items()),
        flush=True,
    )
    return {"build": build, "quality": quality.plain(), "limits": limits.plain()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id, or a folder by its absolute path")
    parser.add_argument("builds", nargs="*", default=BUILDS)
    parser.add_argument("-S", dest="overrides", action="append", default=[])
    parser.add_argument("--json", type=lambda name: Path(name).resolve(), help="append every finding to this file")
    parser.add_argument("--quick", action="store_true", help="leave out generation and far positions")
    arguments = parser.parse_args()
    quiet_libraries()
    common = [f"model.source={arguments.model}", *UNTIMED, *SHORT]
    if arguments.quick:
        common += QUICK
        importlib.import_module("pipeline.evaluation.quality").PROBES.clear()
    done: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(Scratch(Path(root)).root):
        for build in arguments.builds:
            run_stages([*common, *overrides_of(build), *arguments.overrides], done)
            row = report(build) | {"model": arguments.model, "overrides": arguments.overrides}
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
