"""Adapters as training tools leave them: each equals PEFT, or `configure` says what to do."""

import shutil

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.engines.opening import open_engine
from pipeline.errors import InputError
from pipeline.evaluation.merging import check_merges
from pipeline.files import read_json
from pipeline.models.layered_original import LayeredOriginal
from pipeline.runtime.runner import Prompt
from tests.support import tiny
from tests.support.editing import edit_json, edit_tensors, rename_tensors

IDS = tiny.token_rows([12])[0]
WEIGHTS = "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
GROWN = tiny.VOCAB + 3


def train(folder, base, rows=None, tables="auto", **options):
    """Saves an adapter whose every trainable tensor has moved. Returns PEFT's logits, and the ids that gave them."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=tables)
    ids = [*IDS, (rows or tiny.VOCAB) - 1]
    with torch.no_grad():
        return tuned.eval()(torch.tensor([ids])).logits[0].numpy(), ids


MERGED = {
    "the head": {"target_modules": ["q_proj", "lm_head"]},
    "the embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "both ends": {"target_modules": ENDS},
    "both ends, tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole ends": {"modules_to_save": ENDS},
    "a whole embedding": {"modules_to_save": ENDS[:1]},
    "added tokens": {"rows": GROWN, "tables": True},
    "added tokens, trained whole": {"rows": GROWN, "modules_to_save": ENDS},
    "added tokens, with pairs": {"rows": GROWN, "target_modules": ENDS},
    "added tokens, by row": {"rows": GROWN, "tables": True, "trainable_token_indices": [GROWN - 1]},
    "fewer rows": {"rows": tiny.VOCAB - 8, "tables": True},
    "PiSSA": {"init_lora_weights": "pissa"},
    "fast PiSSA": {"init_lora_weights": "pissa_niter_400"},  # enough to converge from any random start
    "OLoRA": {"init_lora_weights": "olora"},
    "DoRA": {"use_dora": True},
}


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("options", MERGED.values(), ids=MERGED)
def test_what_only_merging_can_do_is_named_and_then_equals_peft(here, zoo, options, tied):
    base = zoo.model(tie_word_embeddings=tied)
    expected, ids = train(adapter := here.root / "adapter", base, **options)
    here.write("conf/model/tiny.yaml", f"source: {base}\n")
    here.configure({"lora.sources": ["adapter"]})
    assert "lora.mode=merged" in here.refusal()
    here.configure({"lora.mode": "merged"})
    assert here.warnings() == ""
    with open_engine(zoo.build("openvino", base, merged=(adapter,))[0]) as runner:
        np.testing.assert_allclose(runner.score(Prompt(ids)), expected, atol=2e-3)
    merging = check_merges(
        lambda merged, attached: LayeredOriginal(base, "float32", merged=merged, attached=attached),
        [adapter],
        ids,
        "float32",
    )
    assert merging.value < 1


def test_added_tokens_leave_a_tied_model_tied_and_their_rows_cannot_be_missing(zoo, tmp_path):
    train(tmp_path, zoo.model(), rows=GROWN, tables=True)
    assert LayeredOriginal(zoo.model(), "float32", merged=[tmp_path]).model.config.tie_word_embeddings
    untied = zoo.model(tie_word_embeddings=False)
    train(tmp_path, untied, rows=GROWN, tables=False, modules_to_save=["lm_head"])
    with pytest.raises(InputError, match="3 more token"):
        LayeredOriginal(untied, "float32", merged=[tmp_path])


SPELLINGS = {
    "its name left in": lambda name: name.replace(".weight", ".default.weight"),
    "no prefix": lambda name: name.removeprefix("base_model.model."),
    "wrapped twice": lambda name: f"base_model.model.{name}",
    "compiled": lambda name: f"_orig_mod.{name}",
    "FSDP": lambda name: name.replace(".self_attn", "._fsdp_wrapped_module.self_attn"),
    "without the head": lambda name: name.replace("model.model.", "model."),
}


@pytest.mark.parametrize("rename", SPELLINGS.values(), ids=SPELLINGS)
def test_keys_in_another_spelling_and_later_fields_equal_peft_in_both_modes(here, zoo, rename):
    expected, ids = train(adapter := here.root / "adapter", zoo.model())
    rename_tensors(adapter / WEIGHTS, rename)
    edit_json(adapter / "adapter_config.json", later_option=3, later_switch=False, init_lora_weights="nora")
    here.configure({"lora.sources": ["adapter"]})
    assert "sets later_option, which" in here.warnings()
    with open_engine(zoo.build("openvino", zoo.model(), adapters=(adapter,))[0]) as runner:
        np.testing.assert_allclose(runner.score(Prompt(ids, 0)), expected, atol=2e-4)
    merged = LayeredOriginal(zoo.model(), "float32", merged=[adapter]).model
    np.testing.assert_allclose(merged(torch.tensor([ids])).logits[0], expected, atol=2e-4)


def settings(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def tensors(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


REFUSED = {
    "LoftQ": (settings(init_lora_weights="loftq"), "path_initial_model_for_weight_conversion"),
    "activated LoRA": (settings(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
    "a quoted rank": (settings(r="4"), "r cannot be '4'"),
    "another rank": (settings(r=8), "lacks a pair of rank 8"),
    "no tensors": (tensors(lambda old: {}), "holds no tensors"),
    "empty tensors": (tensors(lambda old: {name: torch.zeros(0) for name in old}), "is empty"),
    "another width": (
        tensors(lambda old: {name: one.repeat(1, 2) if "_A" in name else one for name, one in old.items()}),
        "trained on this model",
    ),
    "two adapters": (
        tensors(
            lambda old: {
                name.replace(".weight", f".{own}.weight"): one.clone() for name, one in old.items() for own in "ab"
            }
        ),
        "several adapters",
    ),
}


@pytest.mark.parametrize(("change", "words"), REFUSED.values(), ids=REFUSED)
@pytest.mark.parametrize("mode", ["runtime", "merged"])
def test_an_adapter_that_cannot_be_applied_is_refused_with_its_cause(here, zoo, change, words, mode):
    change(shutil.copytree(zoo.adapter(zoo.model()), here.root / "adapter"))
    here.configure({"lora.sources": ["adapter"], "lora.mode": mode})
    assert words in here.refusal()


def test_pissa_must_be_the_first_adapter(here, zoo):
    train(here.root / "pissa", zoo.model(), init_lora_weights="pissa")
    here.configure({"lora.sources": [str(zoo.adapter(zoo.model())), "pissa"], "lora.mode": "merged"})
    assert "Put it first" in here.refusal()


def test_another_base_and_an_unused_tokenizer_get_warnings(here, zoo):
    adapter = shutil.copytree(zoo.adapter(zoo.model()), here.root / "adapter")
    here.configure({"lora.sources": ["adapter"]})
    for base in ("/elsewhere/Tiny/", "maker/tiny", "/cache/models--maker--tiny/snapshots/0a1b"):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        assert here.warnings() == ""
    tokenizer = AutoTokenizer.from_pretrained(zoo.model())
    tokenizer.save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="maker/tiny-instruct")
    assert here.warnings() == "Adapter adapter names maker/tiny-instruct as its base, and model.source is models/tiny."
    tokenizer.eos_token, tokenizer.chat_template = "<unk>", "{{ messages }}"
    tokenizer.save_pretrained(adapter)
    assert "its own end token and chat template" in here.warnings()
    here.configure({"lora.tokenizer": "adapter"})
    assert "its own" not in here.warnings()


def test_an_adapter_with_a_new_end_token_and_its_row_passes_the_gate(project, zoo):
    tokenizer = AutoTokenizer.from_pretrained(zoo.model())
    tokenizer.add_tokens([f"<spare{index}>" for index in range(tiny.VOCAB - len(tokenizer))])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("</s>", "<|end|>")
    train(project.root / "models/tuned", zoo.model(), rows=len(tokenizer), modules_to_save=ENDS)
    tokenizer.save_pretrained(project.root / "models/tuned")
    project.configure({"lora.sources": ["models/tuned"], "lora.mode": "merged", "lora.tokenizer": "adapter"})
    project.repro()
    assert read_json(project.root / "artifacts/engine/manifest.json")["end_ids"] == [tiny.END, tiny.VOCAB]
