"""Our reading of a checkpoint, against ModelOpt's own arithmetic; and adapters against PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pipeline.checkpoints.linear import Linear, unpack_int4
from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.simulation import LayeredSimulation, SimulatedLinear, simulate
from pipeline.engines.opening import open_engine
from pipeline.engines.openvino.constants import Matrix, Storage
from pipeline.errors import ArtifactError, ConfigError, EnginesmithError
from pipeline.evaluation.sensitivity import layer_losses
from pipeline.files import read_json
from pipeline.formats import Scheme
from pipeline.models.adapter_config import check_adapter_config
from pipeline.models.adapting import attach_adapters
from pipeline.models.family import describe
from pipeline.models.loading import load_model
from pipeline.models.lora import read_adapter
from pipeline.quantization.recipes import modelopt_config
from pipeline.runtime.original import OriginalRunner
from pipeline.runtime.runner import Prompt, Sampling
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tokenizer_import import import_tokenizer
from tests.support import tiny
from tests.support.comparing import TEXT, kl, quantize_whole
from tests.support.zoo import recipe_for


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TEXT.ids])).logits[0].numpy()


def description(model):
    return describe(read_json(model / "config.json"))


@pytest.mark.parametrize("name", ["int8", "int4", "int4_awq", "int8_sq", "fp8", "w4a8_awq"])
def test_each_layer_read_back_computes_what_modelopt_does(zoo, name):
    """Compared on the layers that the export does not smooth again."""
    model, recipe = load_model(zoo.model(), "float32"), recipe_for(name)
    quantize_whole(model, description(zoo.model()), recipe)
    checkpoint = Checkpoint(zoo.checkpoint(zoo.model(), recipe))
    for module in ("model.layers.0.self_attn.o_proj", "model.layers.1.mlp.down_proj"):
        theirs, ours = model.get_submodule(module), SimulatedLinear(checkpoint.module(module), torch.float32, "cpu")
        x = torch.randn(9, theirs.in_features, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            error = (ours(x) - theirs(x)).norm() / theirs(x).norm()
        # W4A8 kernels round the expanded weights to FP8 as well, which the files do not show.
        assert error < (0.04 if name == "w4a8_awq" else 2e-3)


def test_nvfp4_weights_equal_modelopts_own_decoding(zoo):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    checkpoint, name = Checkpoint(zoo.checkpoint(zoo.model(), recipe_for("nvfp4"))), "model.layers.0.mlp.down_proj"
    ours = checkpoint.module(name).dequantize()
    theirs = NVFP4QTensor(ours.shape, torch.float32, checkpoint.tensor(f"{name}.weight")).dequantize(
        scale=checkpoint.tensor(f"{name}.weight_scale"),
        double_scale=checkpoint.tensor(f"{name}.weight_scale_2"),
        block_sizes={-1: 16},
    )
    torch.testing.assert_close(ours, theirs)
    assert 1e-3 < kl(zoo.original(zoo.model()).score(TEXT), logits(simulate(checkpoint))) < 0.3


def test_a_layer_that_modelopt_passes_over_is_an_error(zoo, monkeypatch):
    def sparing(recipe, disabled):
        return modelopt_config(recipe, [*disabled, "model.layers.1.mlp.down_proj"])

    monkeypatch.setattr("pipeline.quantization.calibration.modelopt_config", sparing)
    with pytest.raises(ArtifactError, match=r"left 1 layer\(s\) unquantized, such as model.layers.1.mlp.down_proj"):
        quantize_whole(load_model(zoo.model(), "float32"), description(zoo.model()), recipe_for("int8"))


def test_the_checkpoint_lists_the_scheme_of_each_quantized_module(zoo):
    recipe = recipe_for("w4a8_awq", head="int8", exclude=("layers.0.*", "k_proj", "up_proj"))
    w4a8 = {"weights": "int4", "group": 32, "inputs": "fp8"}
    assert read_json(zoo.checkpoint(zoo.model(), recipe) / "checkpoint.json")["schemes"] == {
        "model.layers.1.self_attn.o_proj": w4a8,
        "model.layers.1.mlp.down_proj": w4a8,
        "lm_head": {"weights": "int8", "group": None, "inputs": "float"},
    }


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (Scheme(), "it is quantized"),
        (Scheme(weights="int8"), "its weight is torch.uint8"),
        (Scheme(weights="int4", group=64), "256 scales for 64 rows of 128"),
        (Scheme(weights="int4", group=32, inputs="fp8"), "no tensor .*input_scale"),
        (Scheme(weights="nvfp4", group=16), "no tensor .*weight_scale_2"),
    ],
)
def test_tensors_that_contradict_their_scheme_are_not_read(zoo, scheme, message):
    checkpoint = Checkpoint(zoo.checkpoint(zoo.model(), recipe_for("int4")))
    name = "model.layers.0.mlp.down_proj"
    assert checkpoint.module(name).group_size == 32
    checkpoint.info.schemes[name] = scheme
    with pytest.raises(ArtifactError, match=message):
        checkpoint.module(name)


def test_the_fp8_cache_is_simulated_as_modelopt_does(zoo, tmp_path):
    model, recipe = load_model(zoo.model(), "float32"), recipe_for("none", kv_cache="fp8")
    exact = logits(model)
    quantize_whole(model, description(zoo.model()), recipe)
    ours = logits(simulate(Checkpoint(zoo.checkpoint(zoo.model(), recipe))))
    assert kl(logits(model), ours) < 1e-6 < 1e-4 < kl(exact, ours)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_int4_survives_modelopts_packing_and_openvinos_unpacking(tmp_path_factory, pairs, groups, seed):
    import openvino as ov
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8

    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-8, 8, (2 * pairs, 32 * groups), dtype=torch.int8, generator=generator)
    stored = Linear(kind="int4", values=values, scales=torch.rand(2 * pairs, groups, generator=generator) + 0.1)
    assert unpack_int4(pack_int4_in_uint8(stored.dequantize(), stored.scales, 32)).equal(values)
    output = ov.Tensor(ov.Type.f32, list(values.shape))
    storage = Storage(tmp_path_factory.getbasetemp())
    assert ov.Model([Matrix(stored, storage, strict=True).decompressed()], []).evaluate([output], [])
    np.testing.assert_array_equal(output.data, stored.dequantize())


@pytest.mark.parametrize(("paged", "attention"), [(True, "PagedAttention"), (False, "ScaledDotProductAttention")])
def test_openvino_fuses_attention_and_keeps_the_weights_compressed(zoo, paged, attention):
    folder, _ = zoo.build("openvino", zoo.model(), recipe_for("int4", head="int8"), dtype="auto", paged_attention=paged)
    with open_engine(folder) as runner:
        nodes = runner.stepper.compiled.get_runtime_model().get_ordered_ops()
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in nodes]
    assert kinds.count(attention) == 2 and kinds.count("RoPE") == 4 and "MatMul" not in kinds
    weights = [
        node.input(1).get_element_type().get_type_name()
        for node, kind in zip(nodes, kinds, strict=True)
        if kind == "FullyConnected"
    ]
    assert sorted(weights) == ["i4"] * 10 + ["i8"]


def test_openvino_fuses_experts_and_linear_attention(zoo):
    with open_engine(zoo.build("openvino", zoo.model("qwen3_5_moe_text"), recipe_for("int8"))[0]) as runner:
        nodes = runner.stepper.compiled.get_runtime_model().get_ordered_ops()
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in nodes]
    assert (kinds.count("GatherMatmul"), kinds.count("GatedDeltaNet")) == (6, 1)


def test_excluding_the_layers_that_the_estimate_names_spares_the_most(zoo, tmp_path):
    folder = shutil.copytree(zoo.model(), tmp_path / "model")
    tensors, fragile = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.o_proj"
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors[f"{fragile}.weight"][:, ::32] = 2.0  # an outlier in every group makes its steps coarse
    save_file(tensors, folder / "model.safetensors")
    checkpoint, exact = Checkpoint(zoo.checkpoint(folder, recipe_for("int4"))), zoo.original(folder).score(TEXT)
    losses, whole = layer_losses(LayeredSimulation(checkpoint), TEXT.ids), kl(exact, logits(simulate(checkpoint)))
    assert losses[0]["layer"] == fragile
    assert whole / 2 < sum(loss["kl"] for loss in losses) < whole * 2
    spared = Checkpoint(zoo.checkpoint(folder, recipe_for("int4", exclude=(fragile, "layers.0.*.k_proj"))))
    assert kl(exact, logits(simulate(spared))) < whole * (1 - losses[0]["share"] / 2)
    assert [spared.linear(spared.model.blocks[0].linears[role]).kind for role in ("qkv", "o")] == ["float", "int4"]
    with pytest.raises(ConfigError, match="matches no linear layer"):
        zoo.checkpoint(folder, recipe_for("int4", exclude=("lm_hed",)))


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_an_adapter_over_awq_is_rescaled_for_the_folded_norms(zoo, family):
    """The oracle is PEFT over the same rounded weights, with the smoothing moved back out of the norms."""
    folder, decoder = zoo.model(family), description(zoo.model(family))
    path, adapter = zoo.checkpoint(folder, recipe_for("int4_awq")), zoo.adapter(folder)
    checkpoint, unfolded = Checkpoint(path), load_model(folder, "float32")
    for block in decoder.blocks:
        norms = {name: siblings.norm for siblings in block.siblings for name in siblings.modules}
        for linear in block.modules:
            stored, module = checkpoint.module(linear.module), unfolded.get_submodule(linear.module)
            weight = stored.dequantize() * (1 if stored.pre_scale is None else stored.pre_scale)
            if norm := norms.get(linear.module):
                weight *= checkpoint.norm(norm)[0] / unfolded.get_submodule(norm.module).weight
            module.weight.data = weight.T if family == "gpt2" else weight
    expected = logits(attach_adapters(unfolded, [adapter]))
    simulated = simulate(checkpoint, adapters=[adapter])
    np.testing.assert_allclose(logits(simulated), expected, atol=1e-3)
    if family == "llama":
        unscaled = attach_adapters(simulate(checkpoint), [adapter])
        assert kl(expected, logits(unscaled)) > 1e-3, "the test cannot see a missing rescale"


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 32}},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
    ],
)
def test_adapter_options_are_honoured_at_run_time(zoo, options):
    adapter = zoo.adapter(zoo.model(), **options)
    with open_engine(zoo.build("openvino", zoo.model(), adapters=(adapter,))[0]) as runner:
        prompt = Prompt(TEXT.ids, 0)
        np.testing.assert_allclose(runner.score(prompt), zoo.original(zoo.model(), [adapter]).score(prompt), atol=1e-3)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj"]}])
def test_what_run_time_refuses_is_merged_as_peft_computes_it(zoo, options):
    adapter = zoo.adapter(zoo.model(), **options)
    with pytest.raises(EnginesmithError, match=r"lora\.mode=merged"):
        read_adapter(adapter, description(zoo.model()))
    merged = simulate(Checkpoint(zoo.checkpoint(zoo.model(), recipe_for(), merged=(adapter,))))
    np.testing.assert_allclose(
        logits(merged), zoo.original(zoo.model(), [adapter]).score(Prompt(TEXT.ids, 0)), atol=1e-3
    )


def test_an_unsupported_option_a_stray_tensor_and_a_misfit_are_refused(zoo, tmp_path):
    config = read_json(zoo.adapter(zoo.model()) / "adapter_config.json")
    for change in ({"init_lora_weights": "loftq"}, {"layer_replication": [[0, 1]]}):
        with pytest.raises(EnginesmithError, match=next(iter(change))):
            check_adapter_config(config | change, "merged", "mine")
    deeper = zoo.adapter(zoo.model(num_hidden_layers=3))
    for adapter in (deeper, zoo.adapter(zoo.model("qwen3"))):
        for read in (lambda a: read_adapter(a, description(zoo.model())), lambda a: zoo.original(zoo.model(), [a])):
            with pytest.raises(EnginesmithError, match=r"trained on this model|of another model"):
                read(adapter)
    narrow = zoo.build("openvino", zoo.model(), adapters=(zoo.adapter(zoo.model(), target_modules=["v_proj"]),))[0]
    with pytest.raises(EnginesmithError, match="no built adapter"):
        open_engine(narrow, [zoo.adapter(zoo.model())])


def test_float16_overflow_fails_the_reference_too(zoo):
    model = load_model(zoo.model("qwen2"), "float16")
    model.model.layers[0].self_attn.v_proj.bias.fill_(6e4)
    runner = OriginalRunner(model, [tiny.END])
    for run in (lambda: runner.score(TEXT), lambda: runner.generate([TEXT], Sampling(max_new_tokens=2))):
        with pytest.raises(ArtifactError, match="non-finite"):
            run()


def test_a_models_own_sampling_defaults_change_nothing(zoo, tmp_path):
    folder = shutil.copytree(zoo.model(), tmp_path / "model")
    defaults = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 1.3, "eos_token_id": [tiny.END]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    (answer,) = zoo.original(folder).generate([TEXT], Sampling(max_new_tokens=16))[0].beams
    assert zoo.original(zoo.model()).score(Prompt(TEXT.ids + answer))[-17:-1].argmax(-1).tolist() == answer


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_the_engines_tokenizer_and_chat_template_equal_transformers(zoo, family, tmp_path):
    model = zoo.with_familys_tokenizer(family)
    import_tokenizer(model).write(tmp_path)
    ours, theirs = Tokenizer.read(tmp_path), transformers.AutoTokenizer.from_pretrained(model)
    talk = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant", "user"], tiny.sentences(3), strict=True)
    ]
    assert ours.encode_chat(talk) == theirs.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
    for text in ("The river  runs\n", " héllo 你好 🙂</s>x"):
        assert ours.encode(text) == theirs.encode(text)
