"""The TensorRT-LLM worker, checkpoint and runner, beyond the contract suite. The install is the stand-in."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from pipeline.engines.building import build_engine
from pipeline.engines.opening import open_engine
from pipeline.engines.tensorrt_llm.client import Worker, WorkerError
from pipeline.errors import ArtifactError, InputError, UnsupportedError
from pipeline.files import folder_files, read_json, write_json
from pipeline.manifest import check_files, read_manifest
from pipeline.reporting.release import _copy_engine
from pipeline.runtime.runner import Prompt, Sampling, Stop
from pipeline.text.tokenizer_import import import_tokenizer
from tests.engines.tensorrt_llm.helpers import BACKENDS, WINDOWS, build, ended, export
from tests.support import tensorrt_llm_standin as standin
from tests.support import tiny
from tests.support.comparing import GREEDY, PROMPTS, TEXT, beams, kl
from tests.support.zoo import LIMITS, engine_options, recipe_for

TRANSFORMERS_4 = Path(sys.prefix) / "transformers4"


def with_remote_code(model, copy):
    shutil.copytree(model, copy)
    (copy / "modeling.py").write_text("raise SystemExit('remote code was run')\n")
    write_json(copy / "config.json", read_json(copy / "config.json") | {"auto_map": {"AutoModel": "a/b--modeling.M"}})
    return copy


@pytest.mark.parametrize("trust", [False, True])
def test_the_quantizer_gets_our_tokens_and_no_remote_code(zoo, tmp_path, calls, trust):
    model = with_remote_code(zoo.model("phi3"), tmp_path / "prompt-tuned")  # "mpt" in a path would choose MPT
    export(model, tmp_path / "out", recipe_for("fp8", kv_cache="fp8"), trust)
    assert calls("calibrate")[0]["rows"] == WINDOWS
    assert not [name for name in calls("view")[0]["files"] if name.endswith(".py")]
    quantization = read_json(tmp_path / "out/config.json")["quantization"]
    assert quantization["quant_algo"] == quantization["kv_cache_quant_algo"] == "FP8"
    assert not list((tmp_path / "artifacts/.work").iterdir())


def test_chatglm_gets_its_code_and_its_version_only_with_consent(zoo, tmp_path, calls):
    model = with_remote_code(zoo.model("chatglm"), tmp_path / "model")
    with pytest.raises(UnsupportedError, match="trust_remote_code"):
        export(model, tmp_path / "refused", recipe_for())
    export(model, tmp_path / "3", recipe_for(), trust=True)
    write_json(model / "tokenizer_config.json", {"tokenizer_class": "ChatGLMTokenizer"})
    export(model, tmp_path / "2", recipe_for("fp8"), trust=True)
    assert calls("ChatGLMForCausalLM.from_hugging_face")[0]["chatglm_version"] == "chatglm3"
    assert calls("quantize_and_export")[0]["model_dir"] == "chatglm2"
    assert all("modeling.py" in view["files"] for view in calls("view"))


def test_the_first_chatglm_is_built_without_fused_attention(zoo, tmp_path, calls):
    model = with_remote_code(zoo.model("chatglm"), tmp_path / "model")
    (model / "tokenizer.model").rename(model / "ice_text.model")
    sizes = {"position_encoding_2d": True, "vocab_size": tiny.VOCAB, "inner_hidden_size": 128}
    write_json(model / "config.json", read_json(model / "config.json") | sizes)
    export(model, tmp_path / "checkpoint", recipe_for(), trust=True)
    options = engine_options("tensorrt_llm", command=standin.command(), timing_cache=None)
    build_engine(tmp_path / "checkpoint", tmp_path / "engine", options, LIMITS)
    assert calls("ChatGLMForCausalLM.from_hugging_face")[0]["chatglm_version"] == "chatglm"
    assert calls("trtllm-build")[0]["context_fmha"] == "disable"
    assert calls("ModelRunnerCpp.generate")


def test_the_stand_in_rejects_remote_code_and_what_the_contract_lacks(zoo, tmp_path):
    convert = {"loader": "Phi3ForCausalLM", "model": "m", "output": ".", "dtype": "float16", "algorithm": None}
    convert |= {"sizes": {"world_size": 1}, "more": {}}
    for task, arguments, message in (
        ("convert", convert, "remote code would be run"),
        ("convert", convert | {"more": {"use_magic": True}}, "unknown or missing keywords"),
        ("build", {"flags": ["--max_output_len", "8"]}, "unrecognized arguments: --max_output_len"),
    ):
        with Worker(standin.command()) as worker, pytest.raises(WorkerError, match=message):
            with_remote_code(zoo.model("phi3"), worker.folder / "m")
            worker.start(task, arguments)


def test_settings_reach_trtllm_build_and_the_timing_cache_is_kept(zoo, tmp_path, calls):
    settings = {"dtype": "bfloat16", "gemm_plugin": "bfloat16", "timing_cache": "artifacts/timing"}
    settings |= {"build_flags": {"multiple_profiles": "enable", "fast_build": True, "weight_sparsity": False}}
    folder = build(zoo, "tensorrt", recipe=recipe_for("int8"), **settings)
    build(zoo, "tensorrt", recipe=recipe_for("int8"), max_num_tokens=200, **settings)
    first, second = calls("trtllm-build")
    wanted = LIMITS.plain() | {"gemm_plugin": "bfloat16", "multiple_profiles": "enable", "fast_build": True}
    assert wanted.items() <= first.items() and "weight_sparsity" not in first
    assert "input_timing_cache" not in first and "input_timing_cache" in second and second["max_num_tokens"] == 200
    assert str(tmp_path) not in (folder / "tensorrt/config.json").read_text()
    assert read_manifest(folder).details["dtype"] == "bfloat16"
    with open_engine(folder) as runner:
        assert 1e-5 < kl(zoo.original(zoo.model()).score(TEXT), runner.score(TEXT)) < 0.01


def test_two_ranks_run_under_mpirun_and_end_with_the_runner(zoo, calls):
    model = zoo.model()
    adapter = zoo.adapter(model)
    folder, prompts = build(zoo, "tensorrt", adapters=(adapter,), tensor_parallel=2), [replace(TEXT, adapter=0), TEXT]
    assert {"tensorrt/rank0.engine", "tensorrt/rank1.engine"} <= set(folder_files(folder))
    with open_engine(folder) as runner:
        for _ in range(2):
            assert beams(runner, prompts, GREEDY) == beams(zoo.original(model, [adapter]), prompts, GREEDY)
    loads = calls("ModelRunnerCpp.from_dir")  # by build, and here
    assert sorted(load["rank"] for load in loads) == [0, 0, 1, 1]
    assert all(ended(load["pid"]) for load in loads)


@pytest.mark.parametrize("backend", BACKENDS)
def test_adapters_that_its_loader_would_misread_equal_peft(zoo, backend):
    model = zoo.model()
    odd = zoo.adapter(model, target_modules=["q_proj", "down_proj"], alpha_pattern={"q_proj": 20}, use_rslora=True)
    ranked = zoo.adapter(model, seed=2, target_modules=["v_proj"], rank_pattern={"1.self_attn.v_proj": 6})
    folder, oracle = build(zoo, backend, adapters=(odd, ranked)), zoo.original(model, [odd, ranked])
    with open_engine(folder) as runner:
        for prompt in (replace(TEXT, adapter=uid) for uid in (0, 1, -1)):
            np.testing.assert_allclose(runner.score(prompt), oracle.score(prompt), atol=2e-3)
    for other, message in (
        (zoo.adapter(model), "o_proj"),
        (zoo.adapter(model, r=8, target_modules=["q_proj"]), "rank 8"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            open_engine(folder, [other])


@pytest.mark.parametrize("backend", BACKENDS)
def test_end_tokens_keep_their_logits_and_a_stop_word_never_starts_in_the_prompt(zoo, backend):
    oracle = zoo.original(zoo.model())
    (answer,) = beams(oracle, [TEXT], GREEDY)[0]
    with open_engine(build(zoo, backend)) as runner:
        across = replace(GREEDY, stop_words=((TEXT.ids[-1], answer[0]),))
        assert beams(runner, [TEXT], across) == beams(oracle, [TEXT], across) == [[answer]]
        runner.end_ids = oracle.end_ids = (answer[3],)
        kept = replace(GREEDY, keep_logits=True)
        for ours, theirs in zip(*(one.generate([TEXT, PROMPTS[0]], kept) for one in (runner, oracle)), strict=True):
            assert ours.beams == theirs.beams
            np.testing.assert_allclose(ours.logits, theirs.logits, atol=2e-3)
        assert beams(runner, [TEXT], replace(GREEDY, ignore_end=True)) == [[answer]]
        with pytest.raises(UnsupportedError, match="streaming with logits"):
            runner.generate([TEXT], kept, print)
        with pytest.raises(ArtifactError, match="at no end token"):
            runner._finish(answer[:2], GREEDY)


def test_a_prompt_table_that_does_not_fit_is_refused(zoo):
    with open_engine(build(zoo, "tensorrt", max_prompt_embedding_table_size=12)) as runner:
        for shape, message in (((5, 64), "max_prompt_embedding_table_size=15"), ((2, 32), "width is 64")):
            with pytest.raises(InputError, match=message):
                runner.score(replace(TEXT, virtual=np.zeros(shape, np.float32)))


def test_an_engine_from_another_version_or_gpu_is_refused_by_name(zoo, machine):
    folder = build(zoo, "tensorrt")
    for facts, message in (
        ({"version": "1.1.0"}, "built for tensorrt_llm 1.2.1; this machine has 1.1.0"),
        ({"sm": 89}, "built for SM 90"),
        ({"version": "1.3.0"}, "no tensorrt backend"),
    ):
        machine(**facts)
        with pytest.raises(UnsupportedError, match=message):
            open_engine(folder)


@pytest.mark.parametrize("version", ["1.3.0", "1.4.0rc1"])
def test_the_pytorch_backend_runs_on_a_version_without_a_choice_of_sampler(zoo, machine, version):
    folder, sampling = build(zoo, "pytorch"), replace(GREEDY, repetition_penalty=1.7)
    machine(version=version)
    with open_engine(folder) as runner:
        assert beams(runner, PROMPTS[:1], sampling) == beams(zoo.original(zoo.model()), PROMPTS[:1], sampling)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ModelRunnerCpp.from_dir:memory", "ran out of memory"),
        ("ModelRunnerCpp.generate:crash", "ended by SIGSEGV"),
        ("ModelRunnerCpp.generate:error", "a planted fault"),
        ("trtllm-build:memory", "ran out of memory"),
        ("trtllm-build:crash", "ended by SIGSEGV"),
    ],
)
def test_a_failure_is_one_message_with_the_path_of_the_log(zoo, machine, fault, message):
    folder = build(zoo, "tensorrt")
    machine(fault=fault)
    with pytest.raises(WorkerError, match=message) as raised:
        if fault.startswith("trtllm-build"):
            build(zoo, "tensorrt", max_num_tokens=199)
        with open_engine(folder) as runner:
            runner.score(TEXT)
    assert len(str(raised.value).splitlines()) == 2
    assert "stand-in for version" in Path(re.search(r"The log is (\S+)\.", str(raised.value))[1]).read_text()


def test_an_interrupted_request_ends_the_worker(zoo, calls):
    def interrupt(*_):
        raise KeyboardInterrupt

    with open_engine(build(zoo, "tensorrt")) as runner:
        with pytest.raises(KeyboardInterrupt):
            runner.generate([Prompt([5])], Sampling(max_new_tokens=4), interrupt)
        assert ended(calls("ModelRunnerCpp.from_dir")[-1]["pid"])
        with pytest.raises(WorkerError, match="closed"):
            runner.score(TEXT)


def test_a_busy_worker_and_its_child_die_with_their_parent(tmp_path):
    command, record = standin.command(fault="trtllm-build:hang", record=tmp_path / "calls"), tmp_path / "calls"
    script = f"from {Worker.__module__} import Worker; Worker({command}).start('build', {{'flags': []}})"
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        while parent.poll() is None and not (record.exists() and "trtllm-build" in record.read_text()):
            time.sleep(0.05)
        launchers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert ended(json.loads(record.read_text().splitlines()[-1])["pid"])
    assert launchers and not psutil.wait_procs(launchers, timeout=20)[1]
    assert not list((tmp_path / "artifacts/.work").iterdir())


_LOAD = """
import json, sys, transformers
found = {"version": transformers.__version__}
for folder in sys.argv[2:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[1]}], add_generation_prompt=True)
    found[folder] = [config.rope_theta, config.rope_scaling, str(config.dtype), tokenizer.encode(sys.argv[1]), chat]
print(json.dumps(found))
"""


@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="`make .venv/transformers4` installs transformers 4.57.3")
def test_an_exported_checkpoint_loads_under_transformers_4_with_its_rope(zoo):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"original_max_position_embeddings": 32}
    longrope = {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8}
    cases = [
        (zoo.model("llama", rope_scaling=llama3), "fp8", 5000.0, llama3),
        (zoo.model("qwen2"), "none", 1e6, None),
        (zoo.model("phi3", rope_scaling=longrope, max_position_embeddings=1024, rope_theta=2e4), "none", 2e4, longrope),
    ]
    folders = [str(build(zoo, "pytorch", m, recipe_for(name), dtype="float16") / "pytorch") for m, name, *_ in cases]
    text = "Why north? 你好"
    command, path = [sys.executable, "-c", _LOAD, text, *folders], {"PYTHONPATH": str(TRANSFORMERS_4)}
    found = json.loads(subprocess.run(command, env=os.environ | path, stdout=subprocess.PIPE, check=True).stdout)
    assert found["version"] == "4.57.3"
    for folder, (model, _, theta, scaling) in zip(folders, cases, strict=True):
        ours = import_tokenizer(model)
        chat = ours.encode_chat([{"role": "user", "content": text}])
        assert found[folder] == [theta, scaling, "torch.float16", ours.encode(text), chat]


def test_a_stopped_answer_leaves_the_worker_usable_and_an_export_has_no_file_twice(zoo, tmp_path):
    def stop(row, tokens):
        raise Stop

    folder = build(zoo, "pytorch")
    request = [Prompt([5, 6, 7])], Sampling(max_new_tokens=4, ignore_end=True)
    with open_engine(folder) as runner:
        with pytest.raises(Stop):
            runner.generate(*request, stop)
        assert len(runner.generate(*request)[0].beams[0]) == 4
    _copy_engine(folder, read_manifest(folder), tmp_path)
    check_files(tmp_path, read_manifest(tmp_path))
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink()]
    assert len(set(contents)) == len(contents) and (tmp_path / "pytorch/tokenizer.json").is_symlink()
