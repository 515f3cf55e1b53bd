"""A layer at a time against the whole model, under transformers, PEFT and ModelOpt themselves."""

import gc
import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from modelopt.torch.export import export_hf_checkpoint
from peft import PeftModel
from safetensors.torch import load_file, save_file

from pipeline.batch_sizes import RECORDING_TOKENS
from pipeline.checkpoints.reader import Checkpoint
from pipeline.checkpoints.shards import write_shards
from pipeline.checkpoints.simulation import LayeredSimulation, simulate
from pipeline.errors import UnsupportedError
from pipeline.evaluation.recording import final_states, padded, unpadded
from pipeline.evaluation.sensitivity import layer_losses
from pipeline.files import folder_files, read_json, sha256
from pipeline.models.family import describe
from pipeline.models.layered import Layered
from pipeline.models.layered_original import LayeredOriginal
from pipeline.models.loading import load_model
from pipeline.models.passage import Passage, Rows
from pipeline.models.products import FastProducts
from pipeline.quantization import packing
from pipeline.quantization.export import calibrate
from pipeline.quantization.job import CalibrateJob
from pipeline.quantization.progress import Progress
from pipeline.runtime.original import LayeredRunner, OriginalRunner
from pipeline.runtime.runner import BASE, Prompt, Sampling
from tests.support import tiny
from tests.support.comparing import TEXT, kl, quantize_whole
from tests.support.editing import edit_json
from tests.support.zoo import recipe_for

WINDOWS = tiny.token_rows([32] * 4, seed=7)
BATCHES = [np.array(WINDOWS[:3]), np.array(tiny.token_rows([11], seed=1))]


def whole_states(runner, rows):
    with runner.using(rows.adapter):
        return runner.model.get_decoder()(input_ids=torch.tensor(rows.ids), use_cache=False)[0].numpy()


def assert_same_states(layered, whole, scratch):
    batches = [Rows(ids, uid) for ids in BATCHES for uid in range(BASE, whole.adapters)]
    for rows, ours in zip(batches, final_states(layered, batches, scratch, ""), strict=True):
        np.testing.assert_allclose(ours, whole_states(whole, rows), atol=1e-5)


@pytest.fixture
def loads(monkeypatch):
    """For each block that is loaded: its number, and how many others are in memory then."""
    seen, alive, load = [], weakref.WeakSet(), Layered.load

    def counting(self, index):
        part = load(self, index)
        others = len(alive)
        alive.add(next(part.view.get_submodule(part.name).children()))
        seen.append((index, others))
        return part

    monkeypatch.setattr(Layered, "load", counting)
    gc.disable()  # a block that only the collector frees would stay for long
    yield seen
    gc.enable()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gives_the_states_of_the_whole_model(zoo, family, tmp_path):
    folder = zoo.model(family)
    assert_same_states(LayeredOriginal(folder, "float32"), zoo.original(folder), tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"), [("gptj", {"rotary_dim": 8}), ("opt", {"word_embed_proj_dim": 32}), ("gpt_neox", {})]
)
def test_a_family_that_is_not_described_is_run_calibrated_and_simulated(zoo, family, changes, tmp_path):
    """GPT-J's blocks return tuples, OPT has linear layers outside them, and GPT-NeoX renames its head."""
    folder = zoo.model(family, **changes)
    assert_same_states(LayeredOriginal(folder, "float32"), zoo.original(folder), tmp_path)
    for name, most in (("int8", 0.003), ("int4_awq", 0.5)):
        simulation = LayeredSimulation(Checkpoint(zoo.checkpoint(folder, recipe_for(name))))
        assert 0 < kl(zoo.original(folder).score(TEXT), LayeredRunner(simulation).score(TEXT)) < most
        assert layer_losses(simulation, TEXT.ids)[0]["kl"] > 0


@given(st.lists(st.tuples(st.integers(1, 700), st.integers(BASE, 1)), min_size=1, max_size=12))
def test_padded_texts_keep_their_tokens_adapters_and_order(shapes):
    texts = [Prompt(list(range(row + 1, row + 1 + length)), uid) for row, (length, uid) in enumerate(shapes)]
    batches = padded(texts)
    assert all(rows.ids.size <= RECORDING_TOKENS for rows in batches)
    assert [rows.adapter for rows in batches for _ in rows.ids] == [text.adapter for text in texts]
    assert [ids.tolist() for ids in unpadded(texts, (rows.ids for rows in batches))] == [text.ids for text in texts]


@pytest.mark.parametrize("family", ["llama", "mixtral", "lfm2"])
def test_padding_does_not_change_a_texts_states(zoo, family, tmp_path):
    texts = [Prompt(ids) for ids in tiny.token_rows([3, 29, 1, 12], seed=2)]
    model = LayeredOriginal(zoo.model(family), "float32")
    whole = zoo.original(zoo.model(family))
    for text, ours in zip(texts, unpadded(texts, final_states(model, padded(texts), tmp_path, "")), strict=True):
        np.testing.assert_allclose(ours, whole_states(whole, Rows(np.array([text.ids])))[0], atol=1e-5)


@pytest.mark.parametrize("shape", [(5,), (0, 5), (3, 5), (2, 3, 5), (2, 1, 3, 5)])
@pytest.mark.parametrize("biased", [False, True])
def test_fast_products_equal_torchs_own_on_tensors_of_any_layout(shape, biased):
    torch.manual_seed(0)
    x = torch.randn(*shape[:-1], 10)[..., ::2]
    weight = torch.randn(5, 7).T
    bias = torch.randn(14)[::2] if biased else None
    with torch.no_grad(), FastProducts():
        ours = torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(ours, torch.nn.functional.linear(x, weight, bias))


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(zoo.model(), tmp_path / "model")
    (folder / "own.py").write_text(REMOTE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(UnsupportedError, match="trust_remote_code"):
        LayeredOriginal(folder, "float32")
    assert_same_states(LayeredOriginal(folder, "float32", trust_remote_code=True), zoo.original(zoo.model()), tmp_path)


def test_each_batch_has_its_own_adapter_and_some_blocks_have_none(zoo, tmp_path):
    folder = zoo.model()
    adapters = (zoo.adapter(folder, target_modules=["q_proj"], layers_to_transform=[1]), zoo.adapter(folder, seed=5))
    assert_same_states(LayeredOriginal(folder, "float32", attached=adapters), zoo.original(folder, adapters), tmp_path)
    checkpoint = Checkpoint(zoo.checkpoint(folder, recipe_for("int4_awq", head="int8")))
    whole = OriginalRunner(simulate(checkpoint, adapters=adapters), ())
    assert_same_states(LayeredSimulation(checkpoint, adapters=adapters), whole, tmp_path)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "mixtral"])
@pytest.mark.parametrize("options", [{}, {"target_modules": "all-linear"}], ids=["by full name", "all-linear"])
def test_an_adapter_on_a_mixture_targets_in_each_block_what_it_does_in_the_whole(zoo, family, options, tmp_path):
    folder = zoo.model(family)
    adapter = zoo.adapter(folder, **options)
    whole = PeftModel.from_pretrained(load_model(folder, "float32"), adapter, adapter_name="0")
    assert_same_states(LayeredOriginal(folder, "float32", attached=[adapter]), OriginalRunner(whole, ()), tmp_path)


def test_a_passage_loads_each_block_once_and_holds_no_other(zoo, tmp_path, loads):
    list(final_states(LayeredOriginal(zoo.model("smollm3"), "float32"), [*map(Rows, BATCHES)], tmp_path, ""))
    assert loads == [(0, 0), (1, 0), (2, 0), (3, 0)]
    assert not list(tmp_path.iterdir())


class RoomFor:
    def __init__(self, model, blocks):
        self.model, self.blocks = model, blocks

    def free(self):
        return 1e12 if len(self.model._kept) < self.blocks else 1e6 * (len(self.model._kept) == self.blocks)


@pytest.mark.parametrize("family", ["smollm3", "gemma4_text"])
def test_answers_are_the_same_however_many_blocks_are_kept(zoo, family, loads):
    folder = zoo.model(family)
    prompts, sampling = [Prompt(WINDOWS[0][:12])], Sampling(max_new_tokens=3, keep_logits=True, ignore_end=True)
    with FastProducts():  # the same kernels, so that every bit must be equal
        (expected,) = zoo.original(folder).generate(prompts, sampling)
    for blocks, loaded in ((0, 12), (4, 4)):
        model = LayeredOriginal(folder, "float32")
        model.room = RoomFor(model, blocks)
        loads.clear()
        (ours,) = LayeredRunner(model, [tiny.END]).generate(prompts, sampling)
        assert len(loads) == loaded
        np.testing.assert_array_equal(ours.logits, expected.logits)
    model.room = RoomFor(model, 0)  # as when the KV cache has grown
    (ours,) = LayeredRunner(model, [tiny.END]).generate(prompts, sampling)
    assert len(loads) > 4
    np.testing.assert_array_equal(ours.logits, expected.logits)


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_for("int8"),
        recipe_for("int4_awq"),
        recipe_for("int8_sq"),
        recipe_for("fp8", kv_cache="fp8"),
        recipe_for("none", kv_cache="fp8"),
        recipe_for("nvfp4"),
    ],
    ids=lambda recipe: recipe.format,
)
def test_the_checkpoint_is_what_modelopt_makes_of_the_whole_model(zoo, recipe, tmp_path, monkeypatch):
    folder = zoo.model()
    ours = zoo.checkpoint(folder, recipe)
    model = load_model(folder, "float32")
    quantize_whole(model, describe(read_json(folder / "config.json")), recipe)
    for step in packing._JOINING_STEPS:
        monkeypatch.setattr(packing.unified_export_hf, step, lambda *_: None)
    export_hf_checkpoint(model, export_dir=tmp_path)
    theirs = load_file(tmp_path / "model.safetensors")
    as_floats = [
        {name: one.float() for name, one in both.items()} for both in (load_file(ours / "model.safetensors"), theirs)
    ]
    torch.testing.assert_close(*as_floats, rtol=0, atol=0)
    assert read_json(ours / "hf_quant_config.json") == read_json(tmp_path / "hf_quant_config.json")


def calibrated(folder, model, name, **changes):
    folder.mkdir()
    calibrate(CalibrateJob(model=model, output=folder, recipe=recipe_for(name), windows=WINDOWS, **changes))
    return {name: sha256(path) for name, path in folder_files(folder).items()}


@pytest.mark.parametrize("name", ["none", "int4", "int4_awq"])
def test_only_a_calibrated_format_runs_the_model_and_none_holds_two_blocks(zoo, name, tmp_path, monkeypatch, loads):
    runs, through = [], Passage._through
    monkeypatch.setattr(Passage, "_through", lambda *given: runs.append(1) or through(*given))
    calibrated(tmp_path / "checkpoint", zoo.model("smollm3"), name)
    assert bool(runs) == (name == "int4_awq")
    assert loads == [(0, 0), (1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_moe"])
def test_a_stopped_calibration_goes_on_and_ends_with_the_same_bytes(zoo, family, tmp_path, monkeypatch, loads):
    model = zoo.model(family)
    expected = calibrated(tmp_path / "whole", model, "int4_awq")
    last = loads[-1][0]

    def stop_before_the_record(self, index, tensors, *rest, add=Progress.add):
        if index == last:
            self.file(index).write_bytes(b"half")
            raise KeyboardInterrupt
        add(self, index, tensors, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "add", stop_before_the_record)
        calibrated(tmp_path / "stopped", model, "int4_awq", progress=tmp_path / "progress")
    loads.clear()
    assert calibrated(tmp_path / "resumed", model, "int4_awq", progress=tmp_path / "progress") == expected
    assert [index for index, _ in loads] == [last]


TYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.uint8, torch.int64, torch.float8_e4m3fn])
SHAPES = st.lists(st.integers(1, 5), max_size=3)


@given(
    st.lists(st.lists(st.tuples(TYPES, SHAPES), min_size=1, max_size=3), min_size=1, max_size=4), st.integers(1, 600)
)
def test_safetensors_reads_back_the_shards(tmp_path_factory, parts, shard_bytes):
    folder, expected = tmp_path_factory.mktemp("shards"), {}
    for number, kinds in enumerate(parts):
        own = {f"é{number}.{at}": (torch.rand(shape) * 9).to(dtype) for at, (dtype, shape) in enumerate(kinds)}
        save_file(own, folder / str(number))
        expected |= own
    write_shards([folder / str(number) for number in range(len(parts))], folder, shard_bytes)
    shards = {path.name: load_file(path) for path in folder.glob("model*.safetensors")}
    found = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    assert found.keys() == expected.keys()
    assert all(
        one.dtype == expected[name].dtype and one.float().equal(expected[name].float()) for name, one in found.items()
    )
    if len(shards) > 1:
        places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert places == {name: file for file, shard in shards.items() for name in shard}
