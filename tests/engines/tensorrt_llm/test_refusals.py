"""What `configure` and `doctor` say of TensorRT-LLM before any weights move. The install is the stand-in."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from pipeline.engines.registry import parse_options
from pipeline.engines.tensorrt_llm.client import COMMAND_VARIABLE
from pipeline.engines.tensorrt_llm.engine import ENGINE
from pipeline.engines.tensorrt_llm.flags import BUILD_FLAGS, LLM_ARGS
from pipeline.errors import EnginesmithError
from pipeline.planning.composition import compose_params
from pipeline.planning.overrides import patched
from pipeline.planning.target import resolve_target
from pipeline.settings import Config
from pipeline.text.prompts import read_prompts
from tests.support import tensorrt_llm_standin as standin
from tests.support import tiny
from tests.support.zoo import CONF, engine_options

# The sizes of the real models.
_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096}
LLAMA = _7B | {"model_type": "llama", "intermediate_size": 11008, "vocab_size": 32000, "torch_dtype": "float16"}
PHI3 = _7B | {"model_type": "phi3", "hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32064}
PHI3 |= {"sliding_window": 2047, "torch_dtype": "bfloat16"}
CHATGLM = tiny.CHATGLM | {"hidden_size": 4096, "ffn_hidden_size": 13696, "num_attention_heads": 32}
CHATGLM |= {"kv_channels": 128, "num_layers": 28, "seq_length": 8192}
CHATGLM1 = {"model_type": "chatglm", "position_encoding_2d": True, "hidden_size": 4096, "num_layers": 28}
CHATGLM1 |= {"num_attention_heads": 32, "inner_hidden_size": 16384, "vocab_size": 130528, "max_sequence_length": 2048}
ADAPTER = {"r": 8, "target_modules": "all-linear", "rank_pattern": {"o_proj": 16}}


@pytest.fixture(scope="module")
def defaults():
    return compose_params(CONF, ["engine=tensorrt_llm"])[0]


def resolve(params, model, changes=(), adapters=(), **machine):
    for key, value in {"engine.command": standin.command(**machine), **dict(changes)}.items():
        params = patched(params, tuple(key.split(".")), value)
    config = Config.parse(params)
    return resolve_target(config, parse_options(config.engine), model, adapters)


def missing(command, **changes):
    return " ".join(
        f"{lack.problem} {lack.remedy}"
        for lack in ENGINE.missing(engine_options(ENGINE.name, command=command, **changes))
    )


@pytest.mark.parametrize("command", [["no/such/python"], [sys.executable], ["false"]])
def test_a_missing_install_names_the_command_and_the_way_out(command):
    said = missing(command)
    assert "not installed" in said and "enginesmith tensorrt-llm install" in said and "engine=aoti" in said


@pytest.mark.parametrize(
    ("machine", "changes", "message"),
    [
        ({"version": "1.3.0"}, {"backend": "tensorrt"}, "1.3.0 has no tensorrt backend"),
        ({"version": "1.1.0"}, {"backend": "pytorch"}, "1.1.0 has no pytorch backend"),
        ({"gpus": 0}, {}, "no NVIDIA GPU"),
        ({"sm": 75}, {}, "needs SM 80"),
        ({}, {"tensor_parallel": 2, "pipeline_parallel": 2}, "world size is 4, but TensorRT-LLM sees 2"),
        ({}, {"tensor_parallel": 2, "mpirun": ["no-such-mpirun"]}, "2 ranks need no-such-mpirun"),
    ],
)
def test_what_the_machine_lacks_is_named(machine, changes, message):
    assert message in missing(standin.command(**machine), **changes)


def test_the_environment_can_replace_the_command_but_not_the_world_size(monkeypatch):
    monkeypatch.setenv(COMMAND_VARIABLE, " ".join(standin.command()))
    assert not missing(["no/such/python"])
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert "started under mpirun" in missing(["no/such/python"])


def test_versions_and_the_gpu_enter_the_keys_without_an_import(defaults, tmp_path):
    target = resolve(defaults, LLAMA, record=tmp_path / "calls", sm=89)
    settings = ENGINE.requirements(target).settings
    assert (settings["toolchain"]["tensorrt_llm"], settings["hardware"]["sm"]) == ("1.2.1", "89")
    assert not (tmp_path / "calls").exists()


def test_the_default_backend_follows_the_version(defaults):
    for version, layout in (("1.2.1", "tensorrt_llm"), ("1.3.0", "huggingface")):
        assert (
            ENGINE.requirements(resolve(defaults, LLAMA, {"quantize.format": "fp8"}, version=version)).layout == layout
        )


AWQ, FP8 = {"quantize.format": "int4_awq"}, {"quantize.format": "fp8"}
TORCH = FP8 | {"engine.backend": "pytorch"}
TRUST = {"model.trust_remote_code": True}
REFUSED = [
    (LLAMA, FP8, {"sm": 86}, "needs SM 89"),
    (LLAMA, {"quantize.format": "nvfp4"}, {}, "needs SM 100"),
    (LLAMA, {}, {"sm": 100}, "quantize=int8 needs SM below 100"),
    (LLAMA, {"engine.tensor_parallel": 3}, {}, "does not divide the model's 32 attention heads"),
    (LLAMA, {"engine.pipeline_parallel": 3}, {}, "does not divide the model's 32 layers"),
    (LLAMA, AWQ | {"engine.tensor_parallel": 4}, {}, "2752 columns"),
    (LLAMA, AWQ | {"quantize.group_size": 32}, {}, "groups of 128, 64"),
    (LLAMA, {"quantize.format": "w4a8_awq", "quantize.group_size": 64}, {}, "groups of 128 only"),
    (LLAMA, {"engine.mpirun": ["mpirun", "-np", "4"]}, {}, "world size"),
    (LLAMA, AWQ | {"quantize.calib.size": 64}, {}, "would ignore quantize.calib.size"),
    (LLAMA, {"quantize.exclude": ["*.o_proj"]}, {}, "would ignore quantize.exclude"),
    (LLAMA, FP8 | {"quantize.device": "cpu"}, {}, "would ignore quantize.device"),
    (LLAMA, {"quantize.format": "int4", "quantize.group_size": 64}, {}, "would ignore quantize.group_size"),
    (LLAMA, {"engine.dtype": "float32"}, {}, "16-bit activations"),
    (LLAMA, {"engine.paged_kv_cache": False}, {}, "without paged_kv_cache"),
    (LLAMA, {"engine.remove_input_padding": False}, {}, "without remove_input_padding"),
    (LLAMA, {"engine.gemm_plugin": "fp8"}, {}, "gemm_plugin=fp8 does not suit"),
    (LLAMA, {"engine.context_logits": False}, {}, "Fidelity cannot be measured"),
    (LLAMA, {"engine.max_num_tokens": 64}, {}, "max_num_tokens=64"),
    (LLAMA, {"engine.max_lora_rank": 8}, {}, "ignored without run-time adapters"),
    (LLAMA, {"engine.max_prompt_embedding_table_size": 2}, {}, "shared among 4 prompts"),
    (LLAMA, {"engine.build_flags": {"max_seq_len": 9}}, {}, "Set engine.max_seq_len instead"),
    (LLAMA, {"engine.build_flags": {"multiple_profile": "enable"}}, {}, "Did you mean multiple_profiles"),
    (LLAMA, {"engine.build_flags": {"multiple_profiles": True}}, {}, "enable or disable"),
    (LLAMA, {"engine.build_flags": {"streamingllm": "enable"}}, {}, "streamingllm is not passed on"),
    (LLAMA, {"engine.llm_args": {"attn_backend": "FLASHINFER"}}, {}, "ignored by the tensorrt backend"),
    (LLAMA, TORCH | {"engine.gemm_plugin": "fp8"}, {}, "ignored by the pytorch backend"),
    (LLAMA, TORCH | {"engine.max_prompt_embedding_table_size": 8}, {}, "ignored by the pytorch backend"),
    (LLAMA, TORCH | {"engine.llm_args": {"sink_token_length": 4}}, {}, "sink_token_length is not passed on"),
    (LLAMA, TORCH | {"quantize.format": "int8_sq"}, {}, "does not take quantize=int8_sq"),
    (LLAMA, TORCH | {"quantize.format": "none", "quantize.kv_cache": "fp8"}, {}, "kv_cache=fp8"),
    (LLAMA, {"engine.pipeline_parallel": 2}, {}, "hangs on its context logits"),
    (LLAMA, {"engine.build_flags": {"pp_reduce_scatter": "enable"}}, {}, "It should be disable"),
    (PHI3, FP8, {"sm": 100}, "needs SM 89 or 90"),
    (PHI3, {"engine.tensor_parallel": 2}, {}, "cannot split Phi-3"),
    (PHI3, {"engine.max_seq_len": 4096}, {}, "sliding_window=2047"),
    (CHATGLM, {}, {}, "trust_remote_code is off"),
    (CHATGLM, TRUST | FP8 | {"engine.tensor_parallel": 4}, {}, "2 KV heads"),
    (CHATGLM, TORCH, {}, "does not take the chatglm family"),
    (CHATGLM1, TRUST | {"reference.enabled": False, "engine.context_fmha": True}, {}, "nor for ChatGLM-6B"),
]


@pytest.mark.parametrize(("model", "changes", "machine", "message"), REFUSED, ids=[case[-1] for case in REFUSED])
def test_what_would_fail_late_or_be_ignored_is_refused(defaults, model, changes, machine, message):
    with pytest.raises(EnginesmithError, match=message):
        resolve(defaults, model, changes, **machine)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (AWQ, "lora.mode=merged"),
        ({"engine.max_lora_rank": 8}, "has 16"),
        ({"engine.lora_plugin": "disable"}, "drop"),
        (FP8 | {"engine.build_flags": {"gemm_swiglu_plugin": "fp8"}}, "no adapter on the gate"),
    ],
)
def test_adapters_that_would_be_misapplied_are_refused(defaults, changes, message):
    with pytest.raises(EnginesmithError, match=message):
        resolve(defaults, LLAMA, changes, (ADAPTER,))


@pytest.mark.parametrize(
    ("modules", "version", "message"),
    [
        ({"target_modules": ["q_proj"]}, "1.3.0rc5", "before version 1.3.0rc22"),
        ({"target_modules": r".*\.(q|o)_proj"}, "1.3.0", "o_proj"),
        ({"target_modules": "all-linear", "exclude_modules": ["o_proj"]}, "1.3.0", None),
    ],
)
def test_an_adapter_for_qwen3_is_judged_by_its_modules_and_the_version(defaults, modules, version, message):
    qwen3 = LLAMA | {"model_type": "qwen3", "hidden_size": 2560, "head_dim": 128}
    with pytest.raises(EnginesmithError, match=message) if message else nullcontext():
        resolve(defaults, qwen3, TORCH, ({"r": 8} | modules,), version=version)


@pytest.mark.parametrize(
    ("model", "changes", "machine", "warning"),
    [
        (LLAMA, FP8, {"version": "1.5.0"}, "1.5.0 is untested. The tested versions are 1.2, 1.3, 1.4"),
        (LLAMA, {"engine.build_flags": {"nccl_plugin": "float16"}}, {}, "nccl_plugin has no effect"),
        (PHI3, TORCH, {"sm": 120}, "needs SM 89 or 90"),
        (LLAMA, FP8, {"version": "1.4.0rc1", "sm": 100}, None),
        (LLAMA, {"engine.pipeline_parallel": 2, "engine.context_logits": False, "reference.enabled": False}, {}, None),
    ],
)
def test_what_is_doubtful_is_built_with_a_warning(defaults, caplog, model, changes, machine, warning):
    resolve(defaults, model, changes, **machine)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("options", "version", "tags"),
    [
        ({}, "1.2.1", []),
        ({"backend": "auto", "context_fmha": "auto", "build_flags": {"fast_build": True}}, "1.2.1", []),
        ({"backend": "tensorrt"}, "1.2.1", []),
        ({"backend": "pytorch"}, "1.2.1", ["pytorch"]),
        ({"backend": "auto"}, "1.3.0rc5", ["pytorch"]),
        ({"context_fmha": False, "build_flags": {"logits_dtype": "float16"}}, "1.2.1", ["no_fmha", "logits_float16"]),
        ({"build_flags": {"use_fp8_context_fmha": "disable"}}, "1.2.1", ["no_fp8_fmha"]),
    ],
)
def test_backends_and_precisions_have_goldens_of_their_own(options, version, tags):
    assert ENGINE.precision_tags(options, {"tensorrt_llm": version}) == tags


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0", "1.4.0rc1"])
def test_the_phi3_recipe_is_accepted_on_pytorch(version):
    params = compose_params(CONF, ["recipe=phi3-fp8-lora", "engine.backend=pytorch"])[0]
    needs = ENGINE.requirements(resolve(params, PHI3, adapters=(ADAPTER,), version=version))
    assert (needs.layout, needs.kv_scales) == ("huggingface", "one")


def test_every_pass_through_is_in_the_contract():
    contract = json.loads((standin.HERE / "contract.json").read_text())
    for name, takes in BUILD_FLAGS.items():
        known = contract["flags"][name]
        assert set(takes) <= set(known) if isinstance(takes, tuple) else known == {bool: "switch", int: "int"}[takes]
    assert set(LLM_ARGS) <= set(contract["calls"]["LLM"]["optional"].split())


@pytest.mark.parametrize(
    ("recipe", "model", "cases"),
    [("phi3-fp8-lora", PHI3, 3), ("chatglm-6b", CHATGLM1, 2), ("chatglm2-6b", CHATGLM, 3), ("chatglm3-6b", CHATGLM, 3)],
)
def test_each_recipe_is_accepted_at_its_models_real_size(recipe, model, cases):
    params = compose_params(CONF, [f"recipe={recipe}"])[0]
    target = resolve(params, model, adapters=(ADAPTER,) * len(params["lora"]["sources"]))
    assert (target.config.recipe, len(target.config.golden.cases)) == (recipe, cases)
    assert ENGINE.requirements(target).dtype == "float16"
    assert target.config.model.trust_remote_code == recipe.startswith("chatglm")
    assert len(read_prompts(CONF.parent / Path(target.config.golden.prompts))) >= 2
