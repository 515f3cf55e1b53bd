"""Model folders as training tools leave them: each equals the clean model, or `configure` says what to do."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.simulation import simulate
from pipeline.engines.opening import open_engine
from pipeline.errors import EnginesmithError, InputError
from pipeline.files import read_json
from pipeline.models.family import describe
from pipeline.models.stored import check_tensors
from pipeline.quantization.export import calibrate
from pipeline.quantization.job import CalibrateJob
from pipeline.runtime.runner import Prompt
from pipeline.sources.fetching import fetch
from pipeline.sources.tensor_files import list_tensors
from pipeline.specs import DownloadSpec
from tests.support import tiny
from tests.support.editing import edit_json, edit_tensors, rename_tensors
from tests.support.zoo import recipe_for

IDS = tiny.token_rows([12])[0]
WEIGHTS = "model.safetensors"
Q = "model.layers.0.self_attn.q_proj"
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}
OF_TRAINING = {
    "use_cache": False,
    "gradient_checkpointing": True,
    "_attn_implementation": "flash_attention_2",
    "attn_implementation": "flash_attention_2",
    "output_hidden_states": True,
    "return_dict": False,
    "pretraining_tp": 2,
    "attention_dropout": 0.1,
    "temperature": 0.6,
    "max_length": 4096,
    "unsloth_version": "2026.9",
}


def logits(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([IDS])).logits[0].numpy()


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def renamed(rename):
    return lambda folder: rename_tensors(folder / WEIGHTS, rename)


def tensors(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


def files(contents, without=()):
    def change(folder):
        for pattern in without:
            for path in folder.glob(pattern):
                path.unlink()
        for name, text in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

    return change


def fsdp(folder):
    stored = load_file(folder / WEIGHTS)
    torch.save(
        {f"_fsdp_wrapped_module.{name}": one.clone() for name, one in stored.items()}, folder / "pytorch_model_fsdp.bin"
    )
    (folder / WEIGHTS).unlink()


def shards(total):
    def change(folder):
        stored = [(name, tensor.clone()) for name, tensor in load_file(folder / WEIGHTS).items()]
        for part in (1, 2):
            save_file(dict(stored[part - 1 :: 2]), folder / f"model-0000{part}-of-0000{total}.safetensors")
        (folder / WEIGHTS).unlink()

    return change


EQUAL = {
    "torch.compile": renamed(lambda name: f"_orig_mod.{name}"),
    "DDP and checkpointing": renamed(lambda name: "module." + name.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
    "a value head": tensors(
        lambda old: (
            {f"pretrained_model.{name}": one for name, one in old.items()}
            | {"v_head.summary.weight": torch.ones(1, 64)}
        )
    ),
    "no head's prefix": renamed(lambda name: name.removeprefix("model.")),
    "FSDP": fsdp,
    "no index": shards(2),
    "a stale type": config(dtype="bfloat16"),
    "a mistyped type": config(dtype="auto"),
    "a stale vocabulary": config(vocab_size=tiny.VOCAB - 1),
    "a stale quantizer": config(quantization_config=BITSANDBYTES),
    "training fields": config(**OF_TRAINING),
    "a pad id without a row": config(pad_token_id=tiny.VOCAB),
    "other files": files(
        {
            "adapter_config.json": '{"base_model_name_or_path": "maker/base", "peft_type": "LORA"}',
            "generation_config.json": '{"do_sample": false, "temperature": 0, "cache_implementation": "gone"}',
            "model.safetensors.index.json": '{"weight_map": {"a": "model-00001-of-00009.safetensors"}}',
            "training_args.bin": "a pickle",
            "checkpoint-1/config.json": "{}",
        }
    ),
}


@pytest.mark.parametrize("change", EQUAL.values(), ids=EQUAL)
def test_a_folder_that_is_one_step_from_a_clean_one_builds_the_same_engine(here, zoo, change):
    change(here.root / "models/tiny")
    here.run_configure()
    fetch(DownloadSpec.parse(here.json("artifacts/specs/download.json")).model, here.root / "fetched")
    with open_engine(zoo.build("openvino", here.root / "fetched")[0]) as runner:
        np.testing.assert_allclose(runner.score(Prompt(IDS)), logits(zoo.model()), atol=2e-4)
    direct = zoo.original(here.root / "models/tiny").score(Prompt(IDS))  # as `generate --model_dir` reads it
    np.testing.assert_allclose(direct, logits(zoo.model()), atol=2e-4)


REFUSED = {
    "checkpoints only": (
        files({"checkpoint-500/config.json": "{}", "checkpoint-1000/config.json": "{}"}, ["config.json"]),
        "such as models/tiny/checkpoint-1000",
    ),
    "DeepSpeed": (files({"global_step5/mp_rank_00_model_states.pt": ""}, [WEIGHTS]), "zero_to_fp32.py"),
    "sharded FSDP": (files({"pytorch_model_fsdp_0/__0_0.distcp": ""}, [WEIGHTS]), "accelerate merge-weights"),
    "a lost shard": (shards(3), "not one whole set"),
    "no tokenizer": (files({}, ["tokenizer*"]), "into models/tiny."),
    "an adapter too": (files({"adapter_config.json": "{}", "adapter_model.bin": ""}), "whether they were merged"),
    "unmerged": (renamed(lambda name: name.replace("q_proj", "q_proj.base_layer")), "merge_and_unload"),
    "empty tensors": (tensors(lambda old: old | {f"{Q}.weight": torch.zeros(0)}), "q_proj.weight is empty"),
    "integers": (tensors(lambda old: old | {f"{Q}.weight": old[f"{Q}.weight"].char()}), "quantized already"),
    "a stray bias": (tensors(lambda old: old | {f"{Q}.bias": torch.ones(64)}), f"{Q}.bias"),
    "one tensor twice": (tensors(lambda old: old | {f"module.{Q}.weight": torch.ones(64, 64)}), "has both"),
    "no head": (config(tie_word_embeddings=False), "set tie_word_embeddings to true"),
    "more layers": (config(num_hidden_layers=3), "lacks model.layers.2"),
    "other heads": (config(num_key_value_heads=4), "k_proj.weight as [32, 64]"),
    "more layer types": (config(layer_types=["full_attention"] * 4), "lists 4 layers, and num_hidden_layers is 2"),
    "fewer layer types": (config(layer_types=["full_attention"]), "lists 1 layers, and num_hidden_layers is 2"),
    "a quoted size": (config(num_hidden_layers="2"), "num_hidden_layers is '2'"),
    "a quoted switch": (config(tie_word_embeddings="false"), "true or false"),
    "no heads": (config(num_attention_heads=0), "num_attention_heads is 0"),
    "no layers": (config(num_hidden_layers=0), "num_hidden_layers is 0"),
    "endless layers": (config(num_hidden_layers=10**9), "from 1 to 4096"),
    "an endless head": (config(head_dim=1e9), "head_dim is 1000000000.0"),
    "endless positions": (config(max_position_embeddings=10**12), "max_position_embeddings is"),
    "NaN": (config(rms_norm_eps=float("nan")), "rms_norm_eps is NaN"),
    "a list": (files({"config.json": "[]"}), "is no JSON object"),
}


@pytest.mark.parametrize(("change", "words"), REFUSED.values(), ids=REFUSED)
def test_an_ambiguous_folder_is_refused_with_its_cause(here, change, words):
    change(here.root / "models/tiny")
    assert words in here.refusal()


def test_what_is_ignored_is_named(here, zoo):
    edit_json(here.root / "models/tiny/config.json", pad_token_id=999)
    assert "pad_token_id=999" in here.warnings()
    plain = zoo.model("qwen3", rope_scaling=tiny.YARN)
    folder = shutil.copytree(plain, here.root / "yarn")
    edit_json(
        folder / "config.json", ["rope_parameters"], rope_scaling=tiny.YARN | {"attn_factor": 0.9, "finetuned": True}
    )
    with open_engine(engine := zoo.build("openvino", folder)[0]) as runner:
        np.testing.assert_allclose(runner.score(Prompt(IDS)), logits(folder), atol=2e-4)
    assert "attn_factor, finetuned" in read_json(engine / "manifest.json")["notes"][0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_tensors_of_a_sound_model_fit_its_config_and_those_of_a_wider_one_do_not(zoo, family):
    folder = zoo.model(family)
    given = read_json(folder / "config.json")
    check_tensors(describe(given), given, list_tensors(folder), family)
    if family != "chatglm":  # its tensors have other names, so loading checks them
        wider = given | {"n_embd" if family == "gpt2" else "hidden_size": 128}
        with pytest.raises(InputError, match="by config"):
            check_tensors(describe(wider), wider, list_tensors(folder), family)


@given(st.sampled_from(list(tiny.CONFIGS)), st.data())
def test_no_value_in_a_config_ends_in_a_traceback(zoo, family, data):
    sound = read_json(zoo.model(family) / "config.json")
    for key in data.draw(st.lists(st.sampled_from(sorted(sound)), min_size=8, max_size=8)):
        for value in (None, "2", "x", -1, 0, 0.5, 10**9, True, [], [1], {"a": 1}):
            try:
                assert json.dumps(describe(sound | {key: value}).plain())
            except EnginesmithError as error:
                assert "config" in error.problem or "quantized" in error.problem


def test_a_float32_norm_among_bfloat16_matrices_is_not_rounded(zoo, tmp_path):
    folder = shutil.copytree(zoo.model(), tmp_path / "mixed")
    edit_tensors(
        folder / WEIGHTS, lambda old: {name: one.bfloat16() if one.ndim > 1 else one for name, one in old.items()}
    )
    edit_json(folder / "config.json", dtype="float16")
    engine, checkpoint = zoo.build("openvino", folder)
    for name, tensor in load_file(folder / WEIGHTS).items():
        assert torch.equal(Checkpoint(checkpoint).tensor(name), tensor), name
    with open_engine(engine) as runner:
        np.testing.assert_allclose(runner.score(Prompt(IDS)), logits(folder), atol=2e-4)


@pytest.mark.parametrize("format", ["int8", "int8_sq", "int4", "int4_awq", "w4a8_awq", "fp8", "nvfp4"])
def test_a_layer_that_was_added_as_an_identity_stays_one(zoo, tmp_path, format):
    folder = shutil.copytree(zoo.model(), tmp_path / "expanded")
    zeroed = [f"model.layers.1.{part}" for part in ("self_attn.o_proj", "mlp.down_proj", "mlp.up_proj")]
    edit_tensors(folder / WEIGHTS, lambda old: old | {f"{name}.weight": 0 * old[f"{name}.weight"] for name in zeroed})
    checkpoint = Checkpoint(zoo.checkpoint(folder, recipe_for(format)))
    for name in zeroed:
        stored = checkpoint.module(name)
        assert not stored.dequantize().any() and (stored.input_scale is None or stored.input_scale > 0)
    simulated = simulate(checkpoint)(torch.tensor([IDS])).logits[0].numpy()
    assert np.corrcoef(simulated.ravel(), logits(folder).ravel())[0, 1] > 0.8


def test_a_calibration_token_without_a_row_is_named_before_the_model_runs(zoo, tmp_path):
    job = CalibrateJob(model=zoo.model(), output=tmp_path, recipe=recipe_for("int4_awq"), windows=[[5, tiny.VOCAB]])
    with pytest.raises(InputError, match=f"token id {tiny.VOCAB}, but the model has only {tiny.VOCAB} rows"):
        calibrate(job)
