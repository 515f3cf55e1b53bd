"""The whole DAG under DVC and through the real worker process, on a tiny Phi-3. The install is the stand-in."""

import json
import shutil

import numpy as np
import yaml

from pipeline.files import read_json
from tests.support import tensorrt_llm_standin as standin
from tests.support import tiny
from tests.support.project import Project

# The recipe, at a size that the tiny model takes, and with its hub sources replaced by folders.
SMALL_RECIPE = {
    "defaults": ["phi3-fp8-lora", "_self_"],
    "recipe": "small",
    "model": {"name": "tiny", "source": "models/tiny"},
    "quantize": {"calib": {"source": "conf/data/tiny-calibration.txt", "column": "text", "size": 4, "length": 32}},
    "lora": {"sources": ["models/adapter"]},
    "golden": {"prompts": "conf/data/prompts.txt", "max_new_tokens": 8},
    "benchmark": {"baseline": False},
    # Random weights lose more to FP8 than trained ones. Without its adapter the engine is at a KL near 0.5.
    "gate": {"max_total_kl": 0.15, "min_total_top1": 0.5},
}


def test_the_phi3_recipe_on_both_backends_and_on_two_gpus(zoo, tmp_path, warm_python):
    model = zoo.model("phi3")
    project = Project.create(tmp_path / "project", model, warm_python)
    adapter = shutil.copytree(zoo.adapter(model), project.root / "models/adapter")
    shutil.copy(model / "tokenizer.model", adapter)
    template = tiny.CHAT_TEMPLATE.replace("assistant", "the engine")
    (adapter / "tokenizer_config.json").write_text(
        json.dumps(read_json(model / "tokenizer_config.json") | {"chat_template": template})
    )

    def repro(**engine):
        engine |= {"command": standin.command(), "max_input_len": 128, "max_seq_len": 256}
        project.write(
            "conf/recipe/small.yaml", "# @package _global_\n" + yaml.safe_dump(SMALL_RECIPE | {"engine": engine})
        )
        ran = project.repro().ran
        assert project.json("artifacts/metrics/verdict.json")["passed"]
        assert np.load(project.root / "artifacts/golden/tiny/outputId-BS1-BM2.npy").shape[:2] == (1, 2)
        assert project.json("artifacts/engine/tokenizer_config.json")["chat_template"] == template
        assert project.json("artifacts/metrics/speed.json")["decode_tokens_per_s"] > 0
        return ran, project.json("artifacts/engine/manifest.json"), project.json("artifacts/metrics/quality.json")

    project.configure(recipe="small")
    _, manifest, quality = repro()
    assert (manifest["details"]["backend"], manifest["toolchain"]["tensorrt_llm"]) == ("tensorrt", "1.2.1")
    assert {"tensorrt/rank0.engine", "tensorrt/lora/0/adapter_config.json"} <= manifest["files"].keys()
    assert quality["total"]["kl"] > 1e-4 and "engine" not in quality
    assert "stand-in" in project.read("artifacts/logs/tensorrt_llm-build.log")
    assert not project.repro().ran

    ran, manifest, quality = repro(backend="pytorch", tensor_parallel=2)
    assert "reference" not in ran and {"quantize", "build", "golden"} <= ran
    assert (manifest["details"]["backend"], manifest["details"]["world_size"]) == ("pytorch", 2)
    assert quality["engine"]["kl"] < 1e-3 < quality["quantization"]["kl"]
    served = yaml.safe_load(project.read("artifacts/engine/serve.yaml"))
    assert (served["tensor_parallel_size"], served["kv_cache_config"]) == (2, {"dtype": "fp8"})
