"""Each family's description against transformers' own model, and what planning and the cache keys make of it."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from pipeline.engines import registry
from pipeline.errors import EnginesmithError, UnsupportedError
from pipeline.evaluation.verdict import finding_limit
from pipeline.files import read_json
from pipeline.models.decoder import Decoder
from pipeline.models.family import describe, model_types
from pipeline.models.loading import built_in_config
from pipeline.models.mixers import Attending
from pipeline.models.published import text_config
from pipeline.models.separate_experts import separate_experts
from pipeline.planning.composition import compose_params
from pipeline.planning.target import resolve_target
from pipeline.planning.thresholds import resolve_thresholds
from pipeline.results import Finding
from pipeline.settings import Config
from tests.support import tiny
from tests.support.zoo import CONF, LIMITS, engine_options, recipe_for, target_for

# No other field, so that each of a family's defaults counts.
BARE = {"vocab_size": 384, "hidden_size": 256, "num_hidden_layers": 5, "num_attention_heads": 32}
BARE |= {"intermediate_size": 1024, "pad_token_id": None}
LLAMA = BARE | {"model_type": "llama"}
BUILT_IN = [name for name in model_types() if name in transformers.CONFIG_MAPPING]


def test_every_family_has_a_tiny_model():
    assert set(model_types()) == {*tiny.FAMILIES, "glm"}  # which the tiny ChatGLM is loaded as


def assert_describes(config_json):
    """Every tensor of transformers' model has its place in the description, with its shape."""
    decoder = describe(config_json)
    config = built_in_config(text_config(config_json))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    positions = decoder.max_positions * decoder.hidden if decoder.positions else 0
    assert decoder.parameters + positions == pytest.approx(model.num_parameters(), rel=0.01)
    # Of several hundred experts, the first and the last tell as much as all.
    layers = [*range(min(decoder.layers, 7)), decoder.layers - 1]
    blocks = tuple(decoder.blocks[layer] for layer in dict.fromkeys(layers))
    separate_experts(model, replace(decoder, blocks=blocks))
    tensors = {f"{module}.weight" for module in (decoder.embedding, decoder.positions, decoder.head) if module}
    linears = [linear for block in blocks for linear in block.modules]
    norms = [decoder.final_norm, *(norm for block in blocks for norm in block.norms.values())]
    if inputs := decoder.layer_inputs:
        tensors.add(f"{inputs.embedding}.weight")
        linears.append(inputs.projection)
        norms.append(inputs.norm)
    for linear in linears:
        module = model.get_submodule(linear.module)
        assert (linear.rows, linear.columns) == (module.weight.T if isinstance(module, Conv1D) else module.weight).shape
        tensors |= {f"{linear.module}.{key}" for key in ("weight", "bias")[: 1 + linear.bias]}
    for norm in norms:
        module = model.get_submodule(norm.module)
        assert norm.eps == (module.eps if hasattr(module, "eps") else module.variance_epsilon)
        tensors |= {f"{norm.module}.{key}" for key in ("weight", "bias")[: norm.weighted + (norm.kind == "layer")]}
    for block in blocks:
        tensors |= set(block.tensors.values())
        if isinstance(block.mixer, Attending):
            attention = model.get_submodule(block.mixer.module)
            assert block.mixer.scale == pytest.approx(attention.scaling)
            assert bool(block.mixer.rope) == getattr(attention, "use_rope", decoder.positions is None)
            assert block.mixer.window == getattr(attention, "sliding_window", block.mixer.window)
    others = tuple(f".layers.{layer}." for layer in range(decoder.layers) if layer not in layers)
    assert tensors == {name for name in model.state_dict() if not any(other in name for other in others)}
    assert decoder.tied == config.tie_word_embeddings
    if decoder.ropes:
        rotary = type(model.base_model.rotary_emb)(config)
        expected = [buffer for name, buffer in rotary.named_buffers() if "original" not in name]
        for rope in decoder.ropes:
            ours = torch.tensor(rope.frequencies)
            assert any(
                ours.shape == theirs.shape and ours.allclose(theirs, rtol=1e-4, atol=1e-20) for theirs in expected
            )
    # What transformers saves, with every default written out, is the same model; and it survives being stored.
    saved = describe(json.loads(config.to_json_string()))
    assert Decoder.parse(decoder.plain()) == decoder
    assert replace(decoder, published_as=None, left_out=()) == saved


@pytest.mark.parametrize("biases", [{}, {"attention_bias": True, "mlp_bias": True}], ids=["defaults", "biases"])
@pytest.mark.parametrize("model_type", BUILT_IN)
def test_a_description_has_every_tensor_of_transformers_and_its_defaults(model_type, biases):
    needed = {"deepseek_v3": {"num_key_value_heads": 32}, "gemma4_text": {"vocab_size_per_layer_input": 384}}
    assert_describes(BARE | biases | needed.get(model_type, {}) | {"model_type": model_type})


@pytest.mark.parametrize("name", ["tensorrt_llm", "llama_cpp"])
def test_blocks_that_differ_are_refused_by_an_engine_that_reads_only_the_first(name):
    narrow, wide = describe(LLAMA), describe(LLAMA | {"intermediate_size": 2048})
    uneven = replace(narrow, blocks=narrow.blocks[:2] + wide.blocks[2:])
    engine = registry.engine(name)
    engine.check_model(wide, LIMITS, engine.capabilities)
    with pytest.raises(UnsupportedError, match="blocks that differ"):
        engine.check_model(uneven, LIMITS, engine.capabilities)


def refusal(model, *overrides):
    config = Config.parse(compose_params(CONF, list(overrides))[0])
    with pytest.raises(EnginesmithError) as caught:
        resolve_target(config, registry.parse_options(config.engine), model, ())
    return caught.value


CHATGLM1 = BARE | {"model_type": "chatglm", "position_encoding_2d": True}


@pytest.mark.parametrize(
    ("model", "overrides", "named", "suggested"),
    [
        (BARE | {"model_type": "gemma"}, [], "gemma", {"aoti"}),
        (BARE | {"model_type": "glm4_moe", "n_routed_experts": 8}, ["engine=aoti"], "n_routed_experts=8", set()),
        (BARE | {"model_type": "lfm2_moe", "layer_types": ["conv"] * 5}, [], "'conv'", set()),
        (
            BARE | {"model_type": "olmoe", "norm_topk_prob": True},
            ["engine=llama_cpp"],
            "norm_topk",
            {"openvino", "aoti"},
        ),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, [], "does not generate text", set()),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, [], "gptq", set()),
        (BARE | {"model_type": "own_code"}, [], "own_code", set()),
        (BARE | {"model_type": "own_code"}, ["engine=aoti"], "has no class", set()),
        (CHATGLM1, [], "chatglm1", {"tensorrt_llm"}),
        (LLAMA | {"hidden_act": "gelu"}, ["engine=llama_cpp"], "hidden_act", {"openvino", "aoti"}),
        (BARE | {"model_type": "mistral", "sliding_window": 9}, ["engine=llama_cpp"], "=9", {"openvino", "aoti"}),
        (LLAMA, ["quantize=fp8"], "quantize=fp8", {"aoti", "tensorrt_llm"}),
        (LLAMA | {"rope_scaling": tiny.YARN}, ["quantize=fp8"], "quantize=fp8", {"aoti"}),
    ],
)
def test_a_refusal_suggests_the_engines_that_build_the_model_and_no_other(model, overrides, named, suggested):
    error = refusal(model, *overrides)
    assert named in error.problem and error.remedy
    assert {name for name in registry.ENGINES if f"engine={name}" in error.remedy} == suggested


def test_only_a_models_own_family_is_in_its_keys(project):
    folder = "pipeline/models/families"
    for name in ("mistral", "chatglm", "gpt2"):
        project.write(f"{folder}/{name}.py", project.read(f"{folder}/{name}.py") + "EDITED = True\n")
    project.write(f"{folder}/alpaca.py", project.read(f"{folder}/llama.py").replace('"llama"', '"alpaca"'))
    assert project.repro().ran == set()

    def configure():
        before = project.hashes("specs")
        output = project.enginesmith("stage", "configure").output
        return output, {
            name.split("/")[-1] for name, digest in project.hashes("specs").items() if digest != before[name]
        }

    project.write(f"{folder}/llama.py", project.read(f"{folder}/llama.py") + "EDITED = True\n")
    assert configure()[1] == {f"{name}.json" for name in ("calibrate", "record", "reference", "evaluate", "benchmark")}
    # The new file is all that the default engine needs to take its family.
    config = read_json(project.root / "models/tiny/config.json")
    project.write("models/tiny/config.json", json.dumps(config | {"model_type": "alpaca"}))
    assert "on openvino" in configure()[0]


@pytest.mark.parametrize(("family", "allowed"), [("granitemoe", True), ("granite", False)])
def test_the_worst_stretch_of_a_sound_granite_in_int8_on_llama_cpp_is_allowed_only_with_experts(zoo, family, allowed):
    target = target_for(zoo.model(family), engine_options("llama_cpp"), recipe_for("int8", head="int8"))
    measured = Finding(name="engine.stretches", measure="short_kl", value=0.255, detail="")
    assert (measured.value < finding_limit(measured, resolve_thresholds(target))) == allowed
