"""What the AOTInductor engine does beyond the contract. These run on a GPU if there is one."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline import machine
from pipeline.engines.aoti.plan import CHUNK
from pipeline.engines.opening import open_engine
from pipeline.errors import InputError, UnsupportedError
from pipeline.limits import Limits
from pipeline.manifest import read_manifest
from pipeline.runtime.runner import Prompt
from tests.support import tiny
from tests.support.comparing import GREEDY, PROMPTS, TEXT, beams, kl, simulated_logits
from tests.support.zoo import recipe_for


def stepped_logits(runner, ids=TEXT.ids):
    """As `score`, but through the decode step."""
    runner.stepper.start(1)
    return np.concatenate([runner.stepper.extend([[token]]).copy() for token in ids])


def test_an_undescribed_family_equals_transformers_over_several_chunks(zoo):
    """VaultGemma scales its embedding, caps scores and logits, and alternates its windows."""
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 9}
    model = zoo.model("vaultgemma", head_dim=16, sliding_window=9, max_position_embeddings=1024, **caps)
    limits = Limits(max_batch_size=2, max_input_len=CHUNK + 40, max_seq_len=CHUNK + 60, max_beam_width=2)
    oracle, long = zoo.original(model), Prompt(tiny.token_rows([CHUNK + 1])[0])
    with open_engine(zoo.build("aoti", model, limits=limits)[0]) as runner:
        np.testing.assert_allclose(runner.score(long), oracle.score(long), atol=2e-3)
        for sampling in (GREEDY, replace(GREEDY, num_beams=2)):
            assert beams(runner, [long, *PROMPTS], sampling) == beams(oracle, [long, *PROMPTS], sampling)
        assert not runner.stepper.evicts


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bloom", {}, "cannot build this bloom model"),
        ("gemma", {"max_position_embeddings": 64, "rope_scaling": {"type": "dynamic", "factor": 4.0}}, "max_seq_len"),
    ],
)
def test_a_decoder_that_cannot_be_traced_is_refused_by_name(zoo, family, changes, message):
    with pytest.raises(UnsupportedError, match=message):
        zoo.build("aoti", zoo.model(family, **changes))


def test_compiled_experts_and_a_recurrent_state_equal_transformers_over_several_chunks(zoo):
    model = zoo.model("qwen3_5_moe_text", max_position_embeddings=1024)
    limits = Limits(max_batch_size=2, max_input_len=CHUNK + 40, max_seq_len=CHUNK + 60, max_beam_width=2)
    oracle, long = zoo.original(model), Prompt(tiny.token_rows([CHUNK + 1])[0])
    with open_engine(zoo.build("aoti", model, limits=limits)[0]) as runner:
        np.testing.assert_allclose(runner.score(long), oracle.score(long), atol=2e-3)
        for sampling in (GREEDY, replace(GREEDY, num_beams=2)):
            assert beams(runner, [long, *PROMPTS], sampling) == beams(oracle, [long, *PROMPTS], sampling)


@pytest.mark.parametrize("head", ["int4", "fp8"])
def test_a_quantized_head_is_the_tied_embedding_too(zoo, head):
    folder, checkpoint = zoo.build("aoti", zoo.model(), recipe_for("int4", head=head))
    with open_engine(folder) as runner:
        assert kl(simulated_logits(checkpoint), stepped_logits(runner)) < 1e-6


def test_the_fp8_cache_rounds_as_simulated_and_does_not_drift_under_eviction(zoo):
    model, recipe = zoo.model(num_hidden_layers=1), recipe_for(kv_cache="fp8")
    folder, checkpoint = zoo.build("aoti", model, recipe)
    expected, oracle = simulated_logits(checkpoint), zoo.original(model)
    rounding = kl(oracle.score(TEXT), expected)
    with open_engine(folder) as runner:
        assert max(kl(expected, runner.score(TEXT)), kl(expected, stepped_logits(runner))) < rounding / 20
        (tokens,) = tiny.token_rows([400], seed=3)
        runner.stepper.start(1)
        runner.stepper.extend([tokens[:64]])
        errors = []
        for end in range(65, 401):
            runner.stepper.evict(4, 1)
            logits = runner.stepper.extend([[tokens[end - 1]]])
            if end > 360:
                errors.append(kl(oracle.score(Prompt(tokens[:4] + tokens[end - 60 : end]))[-1:], logits))
    assert np.mean(errors) < 3 * rounding
    details = read_manifest(folder).details
    assert bool(details["emulated"]) == (details["setup"]["device"] == "cpu")


def test_layers_share_a_program_unless_they_differ(zoo):
    deep = read_manifest(zoo.build("aoti", zoo.model(num_hidden_layers=5))[0])
    assert len(deep.details["decode"]) == 5 and len(set(deep.details["decode"])) == 1
    folder, checkpoint = zoo.build("aoti", zoo.model(), recipe_for("fp8", exclude=("model.layers.1.*",)))
    assert len(set(read_manifest(folder).details["decode"])) == 2
    with open_engine(folder) as runner:
        assert kl(simulated_logits(checkpoint), stepped_logits(runner)) < 1e-4


def test_opening_and_running_start_no_compiler(zoo, monkeypatch):
    folder = zoo.build("aoti", zoo.model())[0]
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(subprocess, "Popen", None)
    with open_engine(folder) as runner:
        assert beams(runner, PROMPTS, GREEDY) == beams(zoo.original(zoo.model()), PROMPTS, GREEDY)
    with pytest.raises(UnsupportedError, match=r"g\+\+"):
        zoo.build("aoti", zoo.model())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"toolchain": {"torch": "2.0.1"}}, f"torch 2.0.1, but this is torch {machine.version('torch')}"),
        ({"hardware": {"device": "cuda", "name": "Tesla K80", "sm": "37"}}, "Tesla K80 (sm_37)"),
        ({"hardware": {"device": "cpu", "name": "Other (riscv64)"}}, "lacks riscv64"),
    ],
    ids=["torch", "gpu", "cpu"],
)
def test_an_engine_for_another_machine_is_refused_by_name(zoo, tmp_path, change, message):
    folder = shutil.copytree(zoo.build("aoti", zoo.model())[0], tmp_path / "engine")
    replace(read_manifest(folder), **change).write(folder)
    with pytest.raises(UnsupportedError) as refusal:
        open_engine(folder)
    assert message in refusal.value.problem


def test_an_adapter_or_a_table_that_does_not_fit_is_refused(zoo):
    model = zoo.model()
    folder = zoo.build("aoti", model, adapters=(zoo.adapter(model),))[0]
    with pytest.raises(UnsupportedError, match="room for 16"):
        open_engine(folder, [zoo.adapter(model, r=8)])
    with open_engine(folder) as runner, pytest.raises(InputError, match="63 columns"):
        runner.score(replace(TEXT, virtual=np.ones((2, 63), np.float32)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(
    ("dtype", "recipe", "stored", "limit"),
    [
        ("bfloat16", recipe_for(), "bfloat16", 2e-3),
        ("float16", recipe_for("int8", head="int8"), "int8", 1e-4),
        ("bfloat16", recipe_for("int4_awq", head="int4"), "int4", 2e-3),
        ("bfloat16", recipe_for("fp8", kv_cache="fp8", head="fp8"), "float8_e4m3fn", 0.05),
    ],
    ids=["none", "int8", "int4_awq", "fp8"],
)
@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_16_bit_engines_on_cuda_follow_the_simulation_and_repeat(zoo, family, dtype, recipe, stored, limit):
    folder, checkpoint = zoo.build("aoti", zoo.model(family, tie_word_embeddings=True), recipe, dtype=dtype)
    details, expected = read_manifest(folder).details, simulated_logits(checkpoint)
    assert set(details["tensor_types"]) == {stored} and not details["emulated"]
    with open_engine(folder) as runner:
        stepped = stepped_logits(runner)
        for logits in (runner.score(TEXT), stepped):
            # Rounding now and then tips a router.
            assert (np.median if family == "olmoe" else np.mean)([*map(kl, expected, logits)]) < limit
    with open_engine(folder) as runner:
        np.testing.assert_array_equal(stepped_logits(runner), stepped)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v3", "gpt_oss", "qwen3_5_text"])
def test_each_kind_of_attention_decodes_in_16_bits_on_cuda(zoo, family):
    model = zoo.model(family)
    with open_engine(zoo.build("aoti", model, dtype="float16")[0]) as runner:
        assert np.median([*map(kl, zoo.original(model).score(TEXT), stepped_logits(runner))]) < 1e-4
