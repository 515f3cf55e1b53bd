"""Models as they are published: with other towers, in FP8 or MXFP4, or with tensors that nothing uses."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.cli.main import main
from pipeline.engines.opening import open_engine
from pipeline.errors import InputError
from pipeline.files import read_json, write_json
from pipeline.manifest import read_manifest
from pipeline.models.adapting import attach_adapters
from pipeline.models.loading import load_model
from tests.support import tiny
from tests.support.comparing import TEXT
from tests.support.zoo import recipe_for

IDS = torch.tensor([TEXT.ids])


def rewritten(source, folder, tensors=None, **config):
    shutil.copytree(source, folder)
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", read_json(source / "config.json") | config)
    return folder


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits[0].numpy()


def assert_builds_as(zoo, folder, expected, note):
    engine = zoo.build("openvino", folder)[0]
    with open_engine(engine) as runner:
        np.testing.assert_allclose(runner.score(TEXT), expected, atol=2e-3)
    assert note in " ".join(read_manifest(engine).notes)


_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "gemma3": ("gemma3_text", _VISION | {"image_size": 28, "patch_size": 14}),
    "gemma4": ("gemma4_text", _VISION | {"num_key_value_heads": 2, "head_dim": 16}),
    "mistral3": ("ministral3", _VISION | {"model_type": "pixtral", "head_dim": 16}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}),
}


def with_towers(zoo, kind, folder):
    family, vision = TOWERS[kind]
    text = read_json(zoo.model(family) / "config.json")
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data = tiny.random_weight(name, weight.shape, generator)
    model.save_pretrained(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", TOWERS)
def test_a_model_with_towers_builds_its_text_model(zoo, kind, tmp_path):
    expected = logits(with_towers(zoo, kind, tmp_path))
    assert_builds_as(zoo, tmp_path, expected, "left out: vision")


def test_an_adapter_of_a_model_with_towers_reaches_its_text_model(zoo, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(with_towers(zoo, "gemma3", tmp_path / "model"), config)
    tuned.save_pretrained(tmp_path / "adapter")
    engine = zoo.build("openvino", tmp_path / "model", adapters=(tmp_path / "adapter",))[0]
    with open_engine(engine) as runner:
        np.testing.assert_allclose(runner.score(type(TEXT)(TEXT.ids, 0)), logits(tuned), atol=2e-3)


def in_fp8(tensors, block, suffix):
    """The tensors as they are stored, and the floats that those stand for. A block of None is a whole matrix."""
    stored, exact = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight"):
            continue
        height, width = block or weight.shape
        stored[name], exact[name] = weight.to(torch.float8_e4m3fn), weight.clone()
        scales = torch.zeros(-(-weight.shape[0] // height), -(-weight.shape[1] // width))
        for row, column in np.ndindex(scales.shape):
            place = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
            scales[row, column] = weight[place].abs().max() / 448
            stored[name][place] = (weight[place] / scales[row, column]).to(torch.float8_e4m3fn)
            exact[name][place] = stored[name][place].float() * scales[row, column]
        stored[name + suffix] = scales if block else scales.reshape(())
    return stored, exact


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_fp8_in_blocks_is_expanded_exactly(zoo, tmp_path, family):
    source = zoo.model(family)
    stored, exact = in_fp8(load_file(source / "model.safetensors"), (48, 24), "_scale_inv")
    declared = {"quant_method": "fp8", "weight_block_size": [48, 24]}
    folder = rewritten(source, tmp_path / "fp8", stored, quantization_config=declared)
    expected = transformers.AutoModelForCausalLM.from_pretrained(rewritten(source, tmp_path / "exact", exact))
    torch.testing.assert_close(load_model(folder, "auto").state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert_builds_as(zoo, folder, logits(expected), "published FP8 model")


def test_fp8_that_only_hf_quant_config_declares_keeps_its_scales(zoo, tmp_path):
    source = zoo.model()
    stored, exact = in_fp8(load_file(source / "model.safetensors"), None, "_scale")
    folder = rewritten(source, tmp_path / "fp8", stored | {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())})
    with pytest.raises(InputError, match="no use"):
        load_model(folder, "float32")
    write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    expected = transformers.AutoModelForCausalLM.from_pretrained(rewritten(source, tmp_path / "exact", exact))
    assert_builds_as(zoo, folder, logits(expected), "published FP8 model")


def test_mxfp4_is_expanded_as_transformers_does(zoo, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = zoo.model("gpt_oss")
    exact = load_file(source / "model.safetensors")
    stored = dict(exact)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in exact if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = stored.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    folder = rewritten(source, tmp_path / "mxfp4", stored, quantization_config={"quant_method": "mxfp4"})
    expected = transformers.AutoModelForCausalLM.from_pretrained(rewritten(source, tmp_path / "exact", exact))
    assert_builds_as(zoo, folder, logits(expected), "published MXFP4 model")


def test_a_tensor_that_nothing_uses_is_refused_inside_a_layer_and_named_outside(zoo, tmp_path):
    source = zoo.model()
    tensors = load_file(source / "model.safetensors")
    biased = rewritten(source, tmp_path / "biased", tensors | {"model.layers.1.self_attn.q_proj.bias": torch.ones(64)})
    with pytest.raises(InputError, match=r"q_proj\.bias"):
        zoo.build("openvino", biased)
    headed = rewritten(source, tmp_path / "headed", tensors | {"v_head.weight": torch.ones(1, 64)})
    assert_builds_as(zoo, headed, zoo.original(source).score(TEXT), "v_head.weight")


def test_an_adapter_with_a_pair_for_each_expert_is_merged(zoo, tmp_path):
    """As PEFT saved it under transformers 4, where each expert had linear modules."""
    source = zoo.model("qwen3_moe")
    tensors = load_file(source / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    pairs = {}
    for name in [name for name in tensors if ".experts." in name]:
        a, b = (
            0.2 * torch.randn(shape, generator=generator)
            for shape in ((2, tensors[name].shape[1]), (len(tensors[name]), 2))
        )
        tensors[name] = tensors[name] + 2 * b @ a
        pairs |= {f"base_model.model.{name[:-7]}.lora_{half}.weight": matrix for half, matrix in (("A", a), ("B", b))}
    (adapter := tmp_path / "adapter").mkdir()
    save_file(pairs, adapter / "adapter_model.safetensors")
    targets = ["gate_proj", "up_proj", "down_proj"]
    write_json(
        adapter / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": targets}
    )
    expected = zoo.original(rewritten(source, tmp_path / "merged", tensors)).score(TEXT)
    np.testing.assert_allclose(logits(attach_adapters(load_model(source, "float32"), [adapter])), expected, atol=2e-3)
    with open_engine(zoo.build("openvino", source, merged=(adapter,))[0]) as runner:
        np.testing.assert_allclose(runner.score(TEXT), expected, atol=2e-3)


def test_calibration_names_the_experts_that_no_token_reached(zoo, tmp_path):
    source = zoo.model("gpt_oss")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.router.bias"][4] = -100
    for model, unreached in ((source, False), (rewritten(source, tmp_path / "model", tensors), True)):
        notes = read_manifest(zoo.build("openvino", model, recipe_for("int4_awq"))[0]).notes
        assert ("1 expert(s), such as expert 4 of mixture 1" in " ".join(notes)) == unreached


def test_doctor_tells_from_the_config_alone_what_builds_a_model_and_its_size(zoo, tmp_path, capsys):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 4096, "max_position_embeddings": 512}
    model = zoo.model("olmoe", norm_topk_prob=True, **sizes)
    shutil.copy(model / "config.json", tmp_path)
    assert main(["doctor", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    rows = {tuple(words[:2]): words[2:] for words in map(str.split, output.splitlines())}
    built = zoo.build("openvino", model, recipe_for("int8", head="int8"), dtype="auto")[0]
    assert float(rows["openvino", "int8"][0]) == pytest.approx((built / "openvino_model.bin").stat().st_size / 1e6, 0.1)
    assert ("aoti", "fp8") in rows and ("llama_cpp", "int8") not in rows
    assert "Not llama_cpp with none, int8" in output and "norm_topk_prob" in output
    (tmp_path / "config.json").write_text(json.dumps(read_json(model / "config.json") | {"model_type": "own_experts"}))
    assert main(["doctor", str(tmp_path / "config.json")]) != 0
    assert "num_experts=6" in capsys.readouterr().err
