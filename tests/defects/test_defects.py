"""The gate, with default limits and no approved goldens, on quantized builds that are sound and that are not.

The real stages run in this process, so that a defect can be planted in them. TensorRT-LLM is the stand-in.
"""

import importlib
import shutil
from contextlib import chdir

import pytest

from pipeline import specs
from pipeline.graph import CACHED, downstream
from pipeline.results import Verdict
from pipeline.stages import configure
from pipeline.workspace import SUMMARY, UNNAMED, VERDICT
from tests.defects.catalogue import DEFECTS
from tests.support import tensorrt_llm_standin as standin
from tests.support.project import Project

WITH_ADAPTER = {"lora.sources": ["models/adapter"]}
# A random model's best tokens all but tie, so sound rounding changes many of them. So the gate has one check less.
COMMON = {"gate.min_total_top1": None, "benchmark.baseline": False}
# The engine, the format and further settings.
BUILDS = {
    "openvino": ("openvino", "int4", WITH_ADAPTER),
    "stateful": ("openvino", "int8", {"engine.paged_attention": False}),
    "llama_cpp": ("llama_cpp", "int8", WITH_ADAPTER),
    "gguf_type": ("llama_cpp", "none", {"engine.gguf_type": "Q4_0"}),
    "gptq": ("openvino", "int4_gptq", {}),
    "auto": ("llama_cpp", "auto", WITH_ADAPTER | {"quantize.max_kl": 0.03}),
    "merged": ("openvino", "int4", WITH_ADAPTER | {"lora.mode": "merged", "model.prompt_template": "vicuna"}),
    "aoti": ("aoti", "int8", {}),
    "experts": ("openvino", "int4_awq", {}),
    "gguf_experts": ("llama_cpp", "int8", {}),
    "tensorrt_llm": ("tensorrt_llm", "fp8", WITH_ADAPTER | {"engine.backend": "pytorch"}),
}


def on(build, *values, name=None):
    """All tests of one build run in one process, which makes it once."""
    return pytest.param(build, *values, id=name or build, marks=pytest.mark.xdist_group(f"defects-{build}"))


def run_stages(names):
    for stage in (stage for stage in CACHED.values() if stage.name in names):
        importlib.import_module(f"pipeline.stages.{stage.name}").run(
            getattr(specs, stage.spec).read(stage.name), UNNAMED
        )
    return Verdict.read(VERDICT)


@pytest.fixture(scope="module")
def sound(zoo, tmp_path_factory):
    """Call it for the folder of a finished project. Read-only."""
    made = {}

    def build(name):
        if name not in made:
            engine, quantize, settings = BUILDS[name]
            project = Project.create(
                tmp_path_factory.mktemp(name) / "project", zoo.model("granitemoe" if "experts" in name else "llama")
            )
            shutil.copytree(zoo.adapter(zoo.model()), project.root / "models/adapter")
            if engine == "tensorrt_llm":
                settings = settings | {"engine.command": standin.command()}
            project.configure(settings | COMMON, engine=engine, quantize=quantize)
            with chdir(project.root):
                configure.run()
                run_stages(CACHED)
            made[name] = project.root
        return made[name]

    return build


@pytest.mark.parametrize("build", [on(build) for build in BUILDS])
def test_a_sound_build_passes_every_kind_of_check(sound, build):
    verdict = Verdict.read(sound(build) / VERDICT)
    assert verdict.passed, verdict.reasons
    kinds = {check.name.partition(".")[0] for check in verdict.checks}
    assert kinds >= {"total", "engine", "weights", "generation", "text", "far", "goldens"}
    assert ("adapters" in kinds) == ("lora.sources" in BUILDS[build][2])
    assert not verdict.approved_replayed and "no approved goldens" in (sound(build) / SUMMARY).read_text()


@pytest.mark.parametrize(("build", "defect"), [on(defect.build, defect, name=defect.name) for defect in DEFECTS])
def test_a_defect_fails_the_gate_with_the_right_blame(sound, build, defect, tmp_path, monkeypatch):
    folder = shutil.copytree(sound(build), tmp_path / "project", ignore=shutil.ignore_patterns("pipeline", ".git"))
    monkeypatch.chdir(folder)
    defect.plant(monkeypatch)
    verdict = run_stages(downstream([defect.stage]) - {"benchmark"})
    failed = [check.name for check in verdict.checks if not check.passed]
    assert not verdict.passed
    assert any(name.startswith(defect.check) for name in failed), failed
    assert verdict.blame == (defect.blame,), verdict.reasons
