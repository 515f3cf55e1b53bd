"""`int4_gptq` and `auto` on whole models: what they gain, what they estimate, and what they refuse."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pipeline.checkpoints.info import IMPORTANCE_FILE
from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines import registry
from pipeline.errors import ConfigError
from pipeline.evaluation.weights import check_checkpoint
from pipeline.files import folder_files, read_json, sha256
from pipeline.formats import CheckpointRequirements
from pipeline.models.layered_original import LayeredOriginal
from pipeline.quantization.choosing import KL_MARGIN
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.progress import Progress
from pipeline.quantization.standalone import make_checkpoint
from pipeline.text.tokenizer_import import import_tokenizer
from tests.support import tiny
from tests.support.comparing import kl
from tests.support.zoo import engine_options, recipe_for, target_for

WINDOWS = tiny.token_rows([64] * 64, seed=1)
OTHER_TEXT = torch.tensor(tiny.token_rows([64] * 16, seed=2))


def made(zoo, model, recipe, folder, engine="llama_cpp", **more):
    target = target_for(model, engine_options(engine), recipe)
    requirements = registry.engine(engine).requirements(target)
    job = CalibrateJob(model=model, output=folder, recipe=recipe, windows=WINDOWS, requirements=requirements, **more)
    folder.mkdir()
    budget = zoo.budget(target, model) if recipe.method.search else None
    make_checkpoint(job, import_tokenizer(model), (tiny.END,), budget=budget)
    return Checkpoint(folder)


@torch.no_grad()
def loss(zoo, model, checkpoint):
    from pipeline.checkpoints.simulation import simulate

    logits = (one(OTHER_TEXT).logits.flatten(0, 1).numpy() for one in (zoo.original(model).model, simulate(checkpoint)))
    return kl(*logits)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_gptq_is_nearer_to_the_original_than_int4_on_other_text(zoo, tmp_path, family):
    model = zoo.model(family)
    plain, ours = (made(zoo, model, recipe_for(name, head="int4"), tmp_path / name) for name in ("int4", "int4_gptq"))
    assert loss(zoo, model, ours) < 0.8 * loss(zoo, model, plain)


@pytest.mark.parametrize("name", ["int4_gptq", "auto"])
def test_a_stopped_calibration_ends_with_the_same_bytes(zoo, tmp_path, monkeypatch, name):
    model, recipe = zoo.model("granitemoe"), recipe_for(name)
    finished, add = [], Progress.add

    def stop_once(self, index, *rest):
        finished.append(index)
        if finished == [0, 1]:
            raise KeyboardInterrupt
        add(self, index, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Progress, "add", stop_once)
        with pytest.raises(KeyboardInterrupt):
            made(zoo, model, recipe, tmp_path / "stopped", progress=tmp_path / "progress")
        made(zoo, model, recipe, tmp_path / "resumed", progress=tmp_path / "progress")
    made(zoo, model, recipe, tmp_path / "whole")
    assert finished[:3] == [0, 1, 1]
    whole, resumed = (folder_files(tmp_path / one) for one in ("whole", "resumed"))
    assert {name: sha256(path) for name, path in resumed.items()} == {
        name: sha256(path) for name, path in whole.items()
    }


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_weights_of_every_family_pass_the_gate_after_gptq(zoo, family):
    model = zoo.model(family)
    checkpoint = Checkpoint(zoo.checkpoint(model, recipe_for("int4_gptq", head="int4")))
    finding = check_checkpoint(checkpoint, LayeredOriginal(model, "auto"))
    assert 0.1 < finding.value <= 1, finding.detail


def test_positive_scales_are_declared_as_tensorrt_llm_reads_awq(zoo):
    recipe = recipe_for("int4_gptq", kv_cache="fp8", exclude=("*.1.mlp.down_proj",))
    ours = zoo.checkpoint(zoo.model(), recipe, CheckpointRequirements(signed_scales=False))
    modelopts = zoo.checkpoint(zoo.model(), replace(recipe, format="int4_awq"))
    assert read_json(ours / "hf_quant_config.json") == read_json(modelopts / "hf_quant_config.json")
    tensors, theirs = (load_file(folder / "model.safetensors") for folder in (ours, modelopts))
    assert {name: (one.shape, one.dtype) for name, one in tensors.items()} == {
        name: (one.shape, one.dtype) for name, one in theirs.items()
    }
    assert all((one > 0).all() for name, one in tensors.items() if name.endswith("weight_scale"))


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_the_estimate_is_near_the_loss_on_other_text(zoo, tmp_path, family, tied):
    model = zoo.model(family, tie_word_embeddings=tied)
    checkpoint = made(zoo, model, recipe_for("auto", head="auto", max_kl=0.01), tmp_path / "auto")
    search = checkpoint.info.search
    assert 0.008 < search.chosen.kl * KL_MARGIN <= 0.01005
    assert loss(zoo, model, checkpoint) == pytest.approx(search.chosen.kl, rel=0.35)
    assert [point.kl for point in search.curve] == sorted((point.kl for point in search.curve), reverse=True)


def test_a_limit_leaves_room_for_tipped_routers(zoo, tmp_path):
    model = zoo.model("granitemoe")
    checkpoint = made(zoo, model, recipe_for("auto", head="auto", max_kl=0.01), tmp_path / "auto")
    assert KL_MARGIN * checkpoint.info.search.chosen.kl < loss(zoo, model, checkpoint) < 0.01


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["int4_gptq", "auto"])
def test_a_calibration_in_16_bits_loses_about_as_little(zoo, tmp_path, name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model = zoo.model("granitemoe")
    recipe = recipe_for(name, head="int8")
    usual = made(zoo, model, recipe, tmp_path / "usual", "openvino")
    narrow = made(zoo, model, recipe, tmp_path / "narrow", "openvino", dtype="bfloat16", device=device)
    assert loss(zoo, model, narrow) < 1.3 * loss(zoo, model, usual)
    assert check_checkpoint(narrow, LayeredOriginal(model, "auto")).value <= 1


def test_what_an_engine_fuses_has_one_width_and_what_is_excluded_stays(zoo, tmp_path):
    recipe = recipe_for("auto", head="none", max_kl=0.02, exclude=("*.0.self_attn.k_proj",))
    checkpoint = made(zoo, zoo.model("qwen2_moe"), recipe, tmp_path / "auto", "openvino")
    first, second = checkpoint.model.blocks
    assert {checkpoint.scheme(name).weights for name in first.products["qkv"].modules} == {"float"}
    assert len({checkpoint.scheme(name) for name in second.products["qkv"].modules}) == 1
    assert len({checkpoint.scheme(name) for one in second.experts.routed for name in one.inputs.modules}) == 1
    assert checkpoint.head().kind == "float"


def test_a_loss_that_no_choice_reaches_is_refused_with_one_that_is(zoo, tmp_path):
    with pytest.raises(ConfigError, match="is expected to reach") as refusal:
        made(zoo, zoo.model(), recipe_for("auto", head="auto", max_kl=1e-7), tmp_path / "first")
    least = float(re.search(r"max_kl=(\S+) or more", refusal.value.remedy)[1])
    checkpoint = made(zoo, zoo.model(), recipe_for("auto", head="auto", max_kl=least), tmp_path / "second")
    assert np.mean([choice.bits for choice in checkpoint.info.search.choices]) > 7


def test_the_importance_of_each_column_is_its_mean_square_in_transformers(zoo, tmp_path):
    model = zoo.model()
    checkpoint = made(zoo, model, recipe_for("none", importance=True), tmp_path / "none")
    original = zoo.original(model).model
    expected = {}
    for name, module in original.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, x, name=name: expected.update({name: x[0].square().mean((0, 1))})
            )
    with torch.no_grad():
        original(torch.tensor(WINDOWS))
    torch.testing.assert_close(load_file(checkpoint.folder / IMPORTANCE_FILE), expected, rtol=1e-3, atol=0)
