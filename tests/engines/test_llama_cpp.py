"""What the contract suite leaves out: the GGUF file itself, its folds, the growing cache, and other programs."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines.building import build_engine
from pipeline.engines.llama_cpp import huge_pages
from pipeline.engines.llama_cpp.engine import ENGINE
from pipeline.engines.opening import open_engine
from pipeline.errors import ArtifactError, ConfigError, InputError, UnsupportedError
from pipeline.evaluation.verdict import finding_limit
from pipeline.formats import CheckpointRequirements
from pipeline.limits import Limits
from pipeline.manifest import read_manifest
from pipeline.planning.thresholds import resolve_thresholds
from pipeline.results import Finding
from pipeline.runtime.runner import Prompt
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.comparing import GREEDY, PROMPTS, TEXT, beams, kl, simulated_logits
from tests.support.genai import genai_answers
from tests.support.targets import TARGETS
from tests.support.zoo import LIMITS, engine_options, recipe_for, target_for

gguf = pytest.importorskip("gguf", reason="needs EXTRAS=llama-cpp")
pytest.importorskip("llama_cpp", reason="needs EXTRAS=llama-cpp")
TARGET = TARGETS["llama_cpp"]
EXACT = 2e-4  # float32 against float32, on logits with a spread of about 1.2


def tensors(folder):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


@pytest.mark.parametrize(("name", "group", "kind"), [("int8", None, "Q8_0"), ("int4_awq", 64, "Q4_0")])
def test_ggufs_own_decoder_finds_the_checkpoints_integers(zoo, name, group, kind):
    folder, checkpoint = TARGET.build(zoo, zoo.model("qwen2"), recipe_for(name, group_size=group, head="int8"))
    written = tensors(folder)
    for role, tensor_name in (("q", "attn_q"), ("o", "attn_output"), ("up", "ffn_up"), ("down", "ffn_down")):
        tensor = written[f"blk.1.{tensor_name}.weight"]
        stored = Checkpoint(checkpoint).linear(read_manifest(folder).model.blocks[1].linears[role])
        blocks = np.array(tensor.data).reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
        blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
        integers = gguf.dequantize(blocks, tensor.tensor_type).reshape(stored.values.shape)
        assert tensor.tensor_type.name == kind
        np.testing.assert_array_equal(integers, stored.values)
    listed = read_manifest(folder).details["tensor_types"]
    assert listed == {key: sum(t.tensor_type.name == key for t in written.values()) for key in ("F32", "Q8_0", kind)}


@pytest.mark.parametrize(("dtype", "kind"), [("auto", "F16"), ("bfloat16", "BF16")])
def test_sixteen_bits_with_flash_attention_and_an_adapter_stay_near(zoo, dtype, kind):
    model = zoo.model()
    adapter = zoo.adapter(model)
    folder = TARGET.build(zoo, model, adapters=(adapter,), dtype=dtype)[0]
    details, text = read_manifest(folder).details, replace(TEXT, adapter=0)
    assert details["flash_attention"] and set(details["tensor_types"]) == {"F32", kind}
    assert {t.tensor_type.name for t in gguf.GGUFReader(folder / "lora/0/adapter.gguf").tensors} == {kind}
    limit = ENGINE.max_engine_kl(target_for(model, engine_options("llama_cpp", dtype=dtype), recipe_for()))
    with open_engine(folder) as runner:
        assert kl(zoo.original(model, [adapter]).score(text), runner.score(text)) < limit


def test_a_type_of_llama_cpps_own_lists_what_was_really_written(zoo):
    """K types need 256 columns. Only ffn_down has them here, so llama.cpp gives the rest other types."""
    model = zoo.model(intermediate_size=256)
    folder = TARGET.build(zoo, model, dtype="auto", gguf_type="Q4_K_M")[0]
    manifest = read_manifest(folder)
    types = manifest.details["tensor_types"]
    assert {"Q4_K", "Q5_0"} <= set(types) == {tensor.tensor_type.name for tensor in tensors(folder).values()}
    assert set(manifest.files) == {"model.gguf", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    with open_engine(folder) as runner:
        assert 1e-3 < kl(zoo.original(model).score(TEXT), runner.score(TEXT)) < 0.1


def test_a_type_of_llama_cpps_own_spares_a_head_whose_input_has_outliers(zoo):
    written = tensors(TARGET.build(zoo, zoo.model("gpt2"), dtype="auto", gguf_type="Q4_0")[0])
    assert written["token_embd.weight"].tensor_type.name == "F16"
    assert written["blk.0.ffn_up.weight"].tensor_type.name == "Q4_0"


def test_a_build_repeats_byte_for_byte_and_a_cut_file_is_an_error(zoo, tmp_path):
    folder, checkpoint = TARGET.build(zoo, zoo.model())
    again = build_engine(checkpoint, tmp_path, engine_options("llama_cpp", dtype="float32"), LIMITS)
    assert again.files == read_manifest(folder).files
    runner = open_engine(tmp_path)
    runner.close()
    runner.close()
    with pytest.raises(InputError, match="closed"):
        runner.score(TEXT)
    os.truncate(tmp_path / "model.gguf", 50_000)
    with pytest.raises(ArtifactError, match=r"could not load.*not within the file bounds"):
        open_engine(tmp_path, verify=False)


@pytest.mark.parametrize(("family", "changes"), [("phi3", {"num_key_value_heads": 4}), ("gpt2", {})])
def test_a_swapped_adapter_follows_scales_folded_into_fused_layers(zoo, family, changes):
    """Without grouped queries, o is smoothed too, and its scale goes into the v rows of qkv."""
    model = zoo.model(family, **changes)
    built, other = zoo.adapter(model), zoo.adapter(model, seed=1, r=2)
    folder, checkpoint = TARGET.build(zoo, model, recipe_for("int4_awq", head="int8"), adapters=(built,))
    assert Checkpoint(checkpoint).module(read_manifest(folder).model.blocks[0].mixer.o.module).pre_scale is not None
    with open_engine(folder, [other]) as runner:
        for uid, adapters in ((0, [other]), (-1, [])):
            actual = runner.score(replace(TEXT, adapter=uid))
            assert kl(simulated_logits(checkpoint, adapters), actual) < TARGET.weights_kl


def test_a_checkpoint_smoothed_for_another_engine_is_refused(zoo, tmp_path):
    checkpoint = zoo.checkpoint(zoo.model(), recipe_for("int4_awq", head="int8"), CheckpointRequirements())
    with pytest.raises(ArtifactError, match="o_proj has a smoothing scale"):
        build_engine(checkpoint, tmp_path, engine_options("llama_cpp"), LIMITS)


_LONG = Limits(max_batch_size=3, max_input_len=600, max_seq_len=640, max_beam_width=3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"rope_scaling": tiny.YARN}),
        ("llama", {"rope_scaling": tiny.YARN | {"beta_fast": 4, "attention_factor": 1.4}}),
        tiny.VARIANTS["partial_rotary_factor"],
    ],
)
def test_eviction_under_scaled_rope_equals_a_fresh_pass(zoo, family, changes):
    """These scalings lengthen keys, and llama.cpp's own setting for that would do so again at each eviction."""
    model = zoo.model(family, num_hidden_layers=1, **changes)
    (tokens,) = tiny.token_rows([32], seed=5)
    with open_engine(TARGET.build(zoo, model)[0]) as runner:
        runner.stepper.extend([tokens[:16]])
        for token in tokens[16:]:
            runner.stepper.evict(4, 1)
            logits = runner.stepper.extend([[token]])[0]
    np.testing.assert_allclose(logits, zoo.original(model).score(Prompt(tokens[:4] + tokens[-12:]))[-1], atol=EXACT)


def test_the_cache_grows_under_beams_adapters_and_eviction_and_shrinks_again(zoo):
    model = zoo.model(num_hidden_layers=1, max_position_embeddings=640)
    adapter = zoo.adapter(model)
    oracle, (tokens,) = zoo.original(model, [adapter]), tiny.token_rows([600], seed=3)
    with open_engine(TARGET.build(zoo, model, adapters=(adapter,), limits=_LONG)[0]) as runner:
        stepper, before = runner.stepper, runner.score(TEXT)
        np.testing.assert_allclose(runner.score(Prompt(tokens, 0)), oracle.score(Prompt(tokens, 0)), atol=2e-3)
        assert stepper.context.cells == 1024
        # The prompts just fit the first cache, so it grows while beams share cells.
        prompts, wide = [Prompt(tokens[:200], 0), Prompt(tokens[200:245], 0)], replace(GREEDY, num_beams=3)
        assert beams(runner, prompts, wide) == beams(oracle, prompts, wide)
        assert stepper.context.cells == 512
        stepper.start(1)
        stepper.extend([tokens[:250]])
        stepper.evict(4, 10)
        expected = oracle.score(Prompt(tokens[:4] + tokens[14:300]))[-1]
        np.testing.assert_allclose(stepper.extend([tokens[250:300]])[0], expected, atol=2e-3)
        for start in range(300, 600, 30):
            stepper.evict(4, 30)
            stepper.extend([tokens[start : start + 30]])
        assert stepper.context.cells == 512
        np.testing.assert_array_equal(runner.score(TEXT), before)
        assert stepper.context.cells == 256


def test_a_sliding_window_that_covers_the_engine_is_taken_and_never_passed(zoo):
    """As Phi-3-mini's 2047 does with the default of 2048 tokens."""
    model = zoo.model("phi3", sliding_window=LIMITS.max_seq_len - 1)
    folder = TARGET.build(zoo, model)[0]
    assert gguf.GGUFReader(folder / "model.gguf").fields["phi3.context_length"].contents() == LIMITS.max_seq_len - 1
    with open_engine(folder) as runner:
        runner.stepper.extend(tiny.token_rows([LIMITS.max_seq_len - 1]))
        with pytest.raises(UnsupportedError, match="sliding_window"):
            runner.stepper.extend([[5]])


@pytest.mark.parametrize(
    ("family", "changes", "name", "options", "error", "named"),
    [
        ("llama", {}, "int4", {"gguf_type": "Q4_K_M"}, ConfigError, "rounded already"),
        ("llama", {}, "none", {"gguf_type": "Q4_K_M", "dtype": "float32"}, ConfigError, "gguf_type"),
        ("llama", {}, "none", {"flash_attention": True, "dtype": "float32"}, ConfigError, "flash_attention"),
        ("llama", {}, "none", {"gguf_type": "Q4"}, ConfigError, "Q4_K_M"),
        ("llama", {"intermediate_size": 80}, "int8", {}, UnsupportedError, "80 columns"),
        ("qwen2", {"head_dim": 32}, "none", {}, UnsupportedError, "head_dim"),
        ("qwen2", {"rope_scaling": tiny.YARN | {"beta_fast": 4}}, "none", {}, UnsupportedError, "beta_fast"),
        ("qwen2", tiny.VARIANTS["llama3"][1], "none", {}, UnsupportedError, "llama3"),
        ("qwen3", {"attention_bias": True}, "none", {}, UnsupportedError, "attention_bias"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(zoo, family, changes, name, options, error, named):
    with pytest.raises(error, match=named):
        TARGET.build(zoo, zoo.model(family, **changes), recipe_for(name), **{"dtype": "auto"} | options)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_openvino_genai_runs_the_file_alone(zoo, family, tmp_path):
    model = zoo.model(family)
    alone = shutil.copy(TARGET.build(zoo, model, dtype="auto")[0] / "model.gguf", tmp_path)
    properties = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    answers = genai_answers(alone, [PROMPTS[1].ids], GREEDY.max_new_tokens, **properties)
    assert answers == beams(zoo.original(model), PROMPTS[1:2], GREEDY)


def test_llama_cpps_own_program_continues_a_prompt_with_the_adapter(zoo):
    if not (program := shutil.which("llama-completion")):
        pytest.skip("llama-completion is not on PATH; conda-forge's llama.cpp package has it")
    model = zoo.model()
    adapter = zoo.adapter(model)
    folder = TARGET.build(zoo, model, adapters=(adapter,))[0]
    tokenizer, text = Tokenizer.read(folder), "The river runs north"
    prompts = [Prompt(tokenizer.encode(text), uid) for uid in (-1, 0)]
    base, adapted = (tokenizer.decode(new) for (new,) in beams(zoo.original(model, [adapter]), prompts, GREEDY))
    flags = f"-n {GREEDY.max_new_tokens} --temp 0 -t 1 -no-cnv --no-display-prompt -fa off -ctk f32 -ctv f32".split()
    command = [program, "-m", folder / "model.gguf", "--lora", folder / "lora/0/adapter.gguf", "-p", text, *flags]
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60).stdout
    assert output.decode(errors="replace").strip() == adapted.strip() != base.strip()


def test_the_limit_bears_the_worst_stretch_that_a_sound_k_type_has_measured(zoo):
    target = target_for(zoo.model(), engine_options("llama_cpp", gguf_type="Q3_K_S"), recipe_for())
    stretch = Finding(name="far.stretches", measure="short_kl", value=0.092, detail="GPT-2", blame="engine")
    assert finding_limit(stretch, resolve_thresholds(target)) > 1.5 * stretch.value


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_huge_pages_are_asked_for_new_memory_alone():
    def advised(memory):
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        flags = re.search(rf"^{address:x}-.*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
        return "hg" in flags[1].split()

    def allocated():
        """A flag of its own keeps Linux from joining it to a neighbour."""
        memory = mmap.mmap(-1, 1 << 25, flags=mmap.MAP_PRIVATE)
        memory.madvise(next(flags))
        return memory

    flags = iter([mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP])
    earlier = allocated()
    advise = huge_pages.adviser()
    weights = allocated()
    advise()
    assert advised(weights) and not advised(earlier)
