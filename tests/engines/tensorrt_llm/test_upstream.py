"""Faults of TensorRT-LLM itself, which the stand-in copies, and how each is avoided or refused."""

import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.opening import open_engine
from pipeline.engines.tensorrt_llm import adapters as slots
from pipeline.engines.tensorrt_llm import refusals
from pipeline.engines.tensorrt_llm import runner as running
from pipeline.engines.tensorrt_llm.client import Worker, WorkerError
from pipeline.errors import ArtifactError, UnsupportedError
from pipeline.files import read_json, write_json
from pipeline.manifest import read_manifest
from pipeline.runtime.runner import Prompt
from tests.engines.tensorrt_llm.helpers import BACKENDS, build, ended, export
from tests.support import tensorrt_llm_standin as standin
from tests.support import tiny
from tests.support.comparing import GREEDY, PROMPTS, TEXT, beams, kl, simulated_logits
from tests.support.zoo import LIMITS, recipe_for

ADAPTED = replace(TEXT, adapter=0)
ATTENTION = ["q_proj", "v_proj"]


def assert_equals_peft(zoo, folder, model, adapter):
    with open_engine(folder) as runner:
        np.testing.assert_allclose(runner.score(ADAPTED), zoo.original(model, [adapter]).score(ADAPTED), atol=2e-3)


@pytest.mark.parametrize(
    ("family", "modules"), [("phi3", ["gate_up_proj"]), ("llama", ["up_proj"]), ("qwen2", ["gate_proj", "down_proj"])]
)
def test_a_fused_mlp_keeps_its_adapter(zoo, family, modules):
    model = zoo.model(family)
    adapter = zoo.adapter(model, target_modules=modules)
    assert_equals_peft(zoo, build(zoo, "tensorrt", model, adapters=(adapter,)), model, adapter)


def test_an_earlier_engine_that_would_drop_its_adapter_opens_and_refuses_only_that(zoo, tmp_path):
    model = zoo.model()
    adapter = zoo.adapter(model, target_modules=["up_proj"])
    folder = shutil.copytree(build(zoo, "tensorrt", adapters=(adapter,)), tmp_path / "engine")
    manifest = read_manifest(folder)
    replace(manifest, details=manifest.details | {"lora": {"roles": ["up"], "rank": 4}}).write(folder)
    with open_engine(folder) as runner:
        np.testing.assert_allclose(runner.score(TEXT), zoo.original(model).score(TEXT), atol=2e-3)
        with pytest.raises(UnsupportedError, match="Rebuild"):
            runner.score(ADAPTED)


def test_pytorch_refuses_beams_under_an_adapter_and_scores_between_searches_without_loading(zoo, calls):
    adapter, search = zoo.adapter(zoo.model()), replace(GREEDY, num_beams=2)
    with open_engine(build(zoo, "pytorch", adapters=(adapter,))) as runner:
        with pytest.raises(UnsupportedError, match="beam search with an adapter"):
            runner.generate([ADAPTED], search)
        assert beams(runner, [TEXT], search) == beams(zoo.original(zoo.model()), [TEXT], search)
        loads = len(calls("LLM"))
        np.testing.assert_allclose(runner.score(TEXT), zoo.original(zoo.model()).score(TEXT), atol=2e-3)
        assert len(calls("LLM")) == loads
        assert kl(zoo.original(zoo.model(), [adapter]).score(ADAPTED), runner.score(ADAPTED)) < 1e-6


@pytest.mark.parametrize(
    ("backend", "family", "modules", "message"),
    [
        ("pytorch", "mistral", ["down_proj"], "MLP"),
        ("pytorch", "qwen2", ATTENTION, "qwen2"),
        ("pytorch", "qwen3", ["up_proj"], "1.3.0rc22"),
        ("pytorch", "mistral", ["o_proj"], "o_proj"),
        ("tensorrt", "qwen3", ["o_proj"], "o_proj"),
    ],
)
def test_an_adapter_that_would_be_misapplied_is_refused(zoo, monkeypatch, backend, family, modules, message):
    """By `configure`, from its config; by `build`, from its tensors; and by the runner. Without these it goes wrong."""
    model = zoo.model(family)
    adapter = zoo.adapter(model, target_modules=modules)
    for check in ((refusals, "_check_adapters"), (slots, "known_fault"), (running, "known_fault")):
        with pytest.raises(UnsupportedError, match=f"{message}(?s:.*)lora.mode=merged"):
            build(zoo, backend, model, adapters=(adapter,))
        monkeypatch.setattr(*check, lambda *_: None)
    with pytest.raises((AssertionError, WorkerError), match=r"Mismatched elements|layer_idx is required"):
        assert_equals_peft(zoo, build(zoo, backend, model, adapters=(adapter,)), model, adapter)


@pytest.mark.parametrize(
    ("family", "modules", "version"),
    [("mistral", ATTENTION, "1.2.1"), ("qwen3", ["q_proj", "up_proj"], "1.3.0"), ("phi3", "all-linear", "1.4.0rc1")],
)
def test_pytorch_applies_the_adapters_that_its_version_can(zoo, family, modules, version):
    model = zoo.model(family)
    adapter = zoo.adapter(model, target_modules=modules)
    folder = build(zoo, "pytorch", model, adapters=(adapter,), command=standin.command(version=version))
    assert_equals_peft(zoo, folder, model, adapter)


def test_pipeline_stages_of_an_engine_generate_but_give_no_logits(zoo, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_TENSORRT_LLM_TIMEOUT", "30")
    monkeypatch.setattr(refusals, "_check_builder", lambda *_: None)  # the zoo's targets all have a reference
    with open_engine(build(zoo, "tensorrt", pipeline_parallel=2, context_logits=False)) as runner:
        with pytest.raises(UnsupportedError, match="pipeline_parallel"):
            runner.generate([TEXT], replace(GREEDY, keep_logits=True))
        assert beams(runner, PROMPTS[:2], GREEDY) == beams(zoo.original(zoo.model()), PROMPTS[:2], GREEDY)


def test_the_simulation_has_the_fp8_cache_that_pytorch_has(zoo):
    options = {"backend": "pytorch", "command": standin.command(), "dtype": "float16"}
    folder, checkpoint = zoo.build("tensorrt_llm", zoo.model("phi3"), recipe_for("fp8", kv_cache="fp8"), **options)
    with open_engine(folder) as runner:
        assert kl(simulated_logits(checkpoint), runner.score(TEXT)) < 1e-6
    assert Checkpoint(checkpoint).kv_scales("model.layers.1.self_attn") == (1, 1)


@pytest.mark.parametrize(
    ("overlooks", "recipe", "message"),
    [
        ("attention", recipe_for("fp8", kv_cache="fp8"), "kv_cache_quant_algo=None, not FP8"),
        ("everything", recipe_for("int8_sq"), "quant_algo=None, not W8A8_SQ_PER_CHANNEL"),
        ("group_size", recipe_for("int4_awq", group_size=64), "group_size=128, not 64"),
        ("1.mlp.down_proj", recipe_for("fp8"), "model.layers.1.mlp.down_proj.weight"),
    ],
)
def test_what_the_quantizer_passed_over_is_found(zoo, tmp_path, machine, overlooks, recipe, message):
    machine(overlooks=overlooks)
    with pytest.raises(ArtifactError, match=message):
        export(zoo.model(), tmp_path / "out", recipe)


def test_a_pytorch_checkpoint_is_read_back_too(zoo, tmp_path, monkeypatch):
    options = {"backend": "pytorch", "command": standin.command(), "dtype": "float16"}
    _, sound = zoo.build("tensorrt_llm", zoo.model("phi3"), recipe_for("fp8", kv_cache="fp8"), **options)
    path = shutil.copytree(sound, tmp_path / "checkpoint") / "hf_quant_config.json"
    write_json(path, {"quantization": read_json(path)["quantization"] | {"kv_cache_quant_algo": None}})
    monkeypatch.setattr(zoo, "checkpoint", lambda *_: path.parent)
    with pytest.raises(ArtifactError, match="kv_cache_quant_algo=None, not FP8"):
        zoo.build("tensorrt_llm", zoo.model("phi3"), recipe_for("fp8", kv_cache="fp8"), **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_printed_bench_and_eval_lines_run_in_the_folder(zoo, backend):
    folder = build(zoo, backend, adapters=(zoo.adapter(zoo.model()),))
    commands = read_manifest(folder).details["commands"]
    assert [command[0] for command in commands] == ["trtllm-bench", "trtllm-eval"]
    path = {"PATH": os.pathsep.join([str(Path(standin.command()[0]).parent), os.defpath])}
    for command in commands:
        done = subprocess.run(command, cwd=folder, env=os.environ | path, capture_output=True, text=True)
        assert re.search(r"stand-in: \d+ tokens", done.stdout), done.stderr


@pytest.mark.parametrize("step", ["import", "ModelRunnerCpp.generate"])
def test_a_worker_that_hangs_is_ended(zoo, tmp_path, machine, monkeypatch, step):
    folder = build(zoo, "tensorrt")
    machine(fault=f"{step}:hang", record=tmp_path / "calls")
    with pytest.raises(WorkerError, match=r"did not answer within 1 s(?s:.*)ENGINESMITH_TENSORRT_LLM_TIMEOUT"):
        if step == "import":
            monkeypatch.setenv("ENGINESMITH_TENSORRT_LLM_TIMEOUT", "1")
        with open_engine(folder) as runner:
            monkeypatch.setenv("ENGINESMITH_TENSORRT_LLM_TIMEOUT", "1")
            runner.score(TEXT)
    assert ended(int(re.findall(r'"pid": (\d+)', (tmp_path / "calls").read_text())[-1]))


def test_a_worker_that_reads_nothing_and_babbles_is_ended_too(monkeypatch):
    monkeypatch.setenv("ENGINESMITH_TENSORRT_LLM_TIMEOUT", "1")
    script = """echo '@enginesmith {"result": 1}'; while :; do echo waiting; sleep 0.05; done"""
    with Worker(["sh", "-c", script]) as worker:
        worker.start("run", {})
        start, process = time.monotonic(), worker.process
        with pytest.raises(WorkerError, match="did not answer"):
            worker.ask({"more than a pipe holds": "x" * 2**20})
    assert process.poll() is not None and time.monotonic() - start < 20


def test_a_gpu_that_shares_the_hosts_memory_is_usable(zoo, machine):
    folder = build(zoo, "pytorch")
    machine(memory="unified")
    with open_engine(folder) as runner:
        assert beams(runner, PROMPTS[:1], GREEDY) == beams(zoo.original(zoo.model()), PROMPTS[:1], GREEDY)


def test_memory_is_counted_in_megabytes(monkeypatch):
    from pipeline.engines.tensorrt_llm import worker

    monkeypatch.setattr(worker, "_gpu_handles", lambda: [0, 1, 2])
    monkeypatch.setattr(worker, "_memory", lambda handle: (3_000_000, 80 << 30))
    assert worker._used_mb(2) == 6


@pytest.mark.parametrize("backend", BACKENDS)
def test_scores_stay_on_disk_and_the_cache_fits_the_limits(zoo, calls, backend):
    longest = Prompt(tiny.token_rows([LIMITS.max_input_len])[0])
    with open_engine(build(zoo, backend)) as runner:
        first = runner.score(longest)
        runner.score(TEXT)
    assert isinstance(first, np.memmap)
    np.testing.assert_allclose(first, zoo.original(zoo.model()).score(longest), atol=2e-3)
    if backend == "tensorrt":
        tokens = calls("ModelRunnerCpp.from_dir")[-1]["max_tokens_in_paged_kv_cache"] / LIMITS.max_beam_width
    else:
        tokens = calls("KvCacheConfig")[-1]["max_tokens"]
    assert 1 <= tokens / (LIMITS.max_batch_size * LIMITS.max_seq_len) <= 2
