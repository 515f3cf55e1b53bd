"""Each family's description against transformers' own model, and what planning and the cache keys make of it."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from pipeline.engines import registry
from pipeline.errors import EnginesmithError, UnsupportedError
from pipeline.files import read_json
from pipeline.models.decoder import Decoder
from pipeline.models.family import describe, model_types
from pipeline.planning.composition import compose_params
from pipeline.planning.target import resolve_target
from pipeline.settings import Config
from tests.support import tiny
from tests.support.zoo import CONF, LIMITS

# No other field, so that each of a family's defaults counts.
BARE = {"vocab_size": 384, "hidden_size": 256, "num_hidden_layers": 5, "num_attention_heads": 32}
BARE |= {"intermediate_size": 1024, "pad_token_id": None}
LLAMA = BARE | {"model_type": "llama"}
BUILT_IN = [name for name in model_types() if name in transformers.CONFIG_MAPPING]


def test_every_family_has_a_tiny_model():
    assert set(model_types()) == {*tiny.FAMILIES, "glm"}  # which the tiny ChatGLM is loaded as


@pytest.mark.parametrize("biases", [{}, {"attention_bias": True, "mlp_bias": True}], ids=["defaults", "biases"])
@pytest.mark.parametrize("model_type", BUILT_IN)
def test_a_description_has_every_tensor_of_transformers_and_its_defaults(model_type, biases):
    decoder = describe(BARE | biases | {"model_type": model_type})
    config = transformers.AutoConfig.for_model(model_type, **BARE, **biases)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    described = [decoder.embedding, decoder.positions, decoder.final_norm.module, decoder.head]
    for block in decoder.blocks:
        for linear in block.modules:
            module = model.get_submodule(linear.module)
            shape = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
            assert (linear.rows, linear.columns, linear.bias) == (*shape, module.bias is not None)
            described.append(linear.module)
        for norm in filter(None, (block.mixer_norm, block.mixer.q_norm, block.mixer.k_norm, block.ffn_norm)):
            module = model.get_submodule(norm.module)
            assert norm.eps == (module.eps if norm.kind == "layer" else module.variance_epsilon)
            described.append(norm.module)
        attention = model.get_submodule(block.mixer.module)
        assert block.mixer.scale == attention.scaling
        assert bool(block.mixer.rope) == getattr(attention, "use_rope", decoder.positions is None)
    with_weights = {name.rpartition(".")[0] for name, _ in model.named_parameters(remove_duplicate=False)}
    assert set(filter(None, described)) == with_weights
    assert (decoder.tied, decoder.max_positions) == (config.tie_word_embeddings, config.max_position_embeddings)
    assert decoder.smallest_window == getattr(config, "sliding_window", None)
    for rope in decoder.ropes:
        expected = type(model.base_model.rotary_emb)(config).inv_freq
        torch.testing.assert_close(torch.tensor(rope.frequencies), expected)
    # What transformers saves, with every default written out, is the same model; and it survives being stored.
    assert Decoder.parse(decoder.plain()) == decoder == describe(json.loads(config.to_json_string()))


@pytest.mark.parametrize("name", registry.ENGINES)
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
        (BARE | {"model_type": "qwen3_moe", "num_experts": 8}, [], "num_experts=8", set()),
        (BARE | {"model_type": "mixtral", "num_local_experts": 8}, ["engine=aoti"], "num_local_experts=8", set()),
        (BARE | {"model_type": "lfm2", "layer_types": ["conv"]}, [], "'conv'", set()),
        ({"model_type": "gemma3", "text_config": BARE}, [], "text_config", set()),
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
