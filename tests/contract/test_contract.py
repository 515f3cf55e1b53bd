"""What every engine must do, on tiny models, against transformers and PEFT. Choose one with `-k`."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.checkpoints.reader import Checkpoint
from pipeline.engines import registry
from pipeline.engines.opening import open_engine
from pipeline.errors import ArtifactError, InputError, UnsupportedError
from pipeline.files import folder_files, read_json
from pipeline.manifest import read_manifest
from pipeline.models.family import describe
from pipeline.models.features import Feature
from pipeline.quantization.units import model_units
from pipeline.runtime.runner import Prompt
from tests.support import tiny
from tests.support.comparing import GREEDY, PROMPTS, TEXT, beams, kl, simulated_logits
from tests.support.targets import REAL_TENSORRT_LLM, TARGETS
from tests.support.zoo import LIMITS, engine_options, recipe_for, target_for


@pytest.fixture(params=TARGETS)
def target(request):
    return TARGETS[request.param]


@pytest.fixture
def zoo(zoo, float16_zoo, target):
    return zoo if "float32" in target.takes.dtypes else float16_zoo


def each(values):
    """A case for each engine and each of the values that it declares."""
    return [pytest.param(t, value, id=f"{name}-{value}") for name, t in TARGETS.items() for value in values(t.takes)]


def families(takes):
    return [family for family in tiny.FAMILIES if takes.families is None or family in takes.families]


def needs(target, capability):
    if not getattr(target.takes, capability):
        pytest.skip(f"{target.engine} does not declare {capability}")


def description(zoo, case):
    return describe(read_json(model_of(zoo, case) / "config.json"))


def model_of(zoo, case):
    """`case` is a family, or one of `tiny.VARIANTS`."""
    family, changes = tiny.VARIANTS.get(case, (case, {}))
    return zoo.model(family, **changes)


# The variants that each engine must refuse, with words of the refusal. It must build all others of its families.
_TENSORRT_LLM_REFUSES = {
    "yarn": "yarn",
    "beta_fast": "yarn",
    "truncate_by_tensor": "yarn",
    "partial_rotary_factor": "partial_rotary_factor",
    "sliding_window": "sliding_window=9",
    "attention_bias": "attention_bias",
    "hidden_act": "hidden_act",
    "activation_function": "activation_function",
    "scale_attn": "scale_attn",
    "mlp_only_layers": "blocks that differ",
    "q_lora_rank": "norm_topk_prob",
}
REFUSED = {
    "openvino": {},
    "aoti": {},
    "llama_cpp": {
        "no_rope_layers": "no_rope_layers",
        "nope_with_window": "sliding_window=9",
        "sliding_window": "sliding_window=9",
        "hidden_act": "hidden_act",
        "activation_function": "activation_function",
        "swiglu_limit": "swiglu_limit",
        "mlp_only_layers": "blocks that differ",
        "rope_interleave": "neighbouring channels",
        "linear_value_head_dim": "linear_value_head_dim",
        "conv_bias": "conv_bias",
    },
    "tensorrt_llm": _TENSORRT_LLM_REFUSES,
}


def variants(target):
    return [case for case, (family, _) in tiny.VARIANTS.items() if family in families(target.takes)]


def computed(target):
    return families(target.takes) + [case for case in variants(target) if case not in REFUSED[target.engine]]


def really_computed(target):
    """The stand-in of TensorRT-LLM is transformers, so running a variant on it would prove nothing."""
    stand_in = target.engine == "tensorrt_llm" and not REAL_TENSORRT_LLM
    return families(target.takes) if stand_in else computed(target)


@pytest.mark.parametrize(
    ("target", "case"),
    [pytest.param(t, case, id=f"{name}-{case}") for name, t in TARGETS.items() for case in really_computed(t)],
)
def test_logits_greedy_and_beams_equal_transformers(zoo, target, case):
    model = model_of(zoo, case)
    if (target.engine, case) == ("llama_cpp", "truncate"):
        with pytest.raises(UnsupportedError, match="truncate"):
            target.build(zoo, model)
        return
    oracle = zoo.original(model)
    with open_engine(target.build(zoo, model)[0]) as runner:
        np.testing.assert_allclose(runner.score(TEXT), oracle.score(TEXT), atol=target.logit_tolerance)
        assert beams(runner, PROMPTS, GREEDY) == beams(oracle, PROMPTS, GREEDY)
        if case in tiny.FAMILIES:
            search = replace(GREEDY, num_beams=3, length_penalty=1.3)
            assert beams(runner, PROMPTS, search) == beams(oracle, PROMPTS, search)


def test_every_feature_that_an_engine_declares_is_among_its_cases(zoo, target):
    takes = target.takes
    declared = frozenset().union(*takes.families.values()) if takes.families else takes.features
    tested = frozenset().union(*(description(zoo, case).features for case in computed(target)))
    assert tested == declared - {Feature.OPAQUE}  # which test_aoti.py covers


def test_an_engine_refuses_by_name_the_variants_that_it_cannot_compute_and_no_others(zoo, target):
    refusals = {}
    for case in variants(target):
        try:
            registry.engine(target.engine).check_model(description(zoo, case), LIMITS, target.takes)
        except UnsupportedError as error:
            refusals[case] = error.problem
    expected = {case: words for case, words in REFUSED[target.engine].items() if case in variants(target)}
    assert refusals.keys() == expected.keys()
    assert [case for case, words in expected.items() if words not in refusals[case]] == []


def some(takes, *chosen):
    """Those of these families that the engine takes. TEST_FAMILIES=all asks for every one instead."""
    return [family for family in families(takes) if family in chosen or os.environ.get("TEST_FAMILIES") == "all"]


def formats_and_families(takes):
    """Each format on Llama and on experts, and those that move the most tensors on each other kind of block."""
    blocks = ("phi3", "gpt2", "chatglm", "gemma4_text", "olmo2", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "lfm2")
    cases = [f"{family}-{name}" for family in some(takes, "llama", "qwen2_moe") for name in takes.formats[1:]]
    moving = [name for name in ("int4_awq", "auto") if name in takes.formats]
    return list(dict.fromkeys(cases + [f"{family}-{name}" for family in some(takes, *blocks) for name in moving]))


def distance(expected, actual, target, family):
    """Rounded activations now and then tip a router, or a tiny recurrent state, so there the median counts."""
    rounds = target.weights_kl > 1e-4 and any(word in str(tiny.CONFIGS.get(family)) for word in ("experts", "linear_"))
    return np.median([*map(kl, expected, actual)]) if rounds else kl(expected, actual)


def halfway(zoo, target, model):
    """`quantize=auto`, with a budget between all of 4 bits and all of 8."""
    recipe = recipe_for("auto", head="auto")
    wanted = target_for(model, engine_options(target.engine, dtype="float32", **target.options), recipe)
    budget = zoo.budget(wanted, model)
    sizes = [unit.sizes.values() for unit in model_units(wanted.model, recipe, budget)]
    return replace(recipe, max_mb=(budget.fixed_bytes + sum(min(one) + max(one) for one in sizes) / 2) / 1e6)


STORED_AS = {"int8_sq": "int8", "int4_awq": "int4", "int4_gptq": "int4", "w4a8_awq": "int4"}


@pytest.mark.parametrize(("target", "case"), each(formats_and_families))
def test_each_format_is_read_back_as_exported(zoo, target, case):
    family, name = case.split("-")
    if target.options.get("backend") == "tensorrt":
        pytest.skip("this checkpoint layout cannot be simulated")
    head = "int8" if "int8" in target.takes.heads else "none"
    recipe = recipe_for(name, head=head)
    if recipe.method.search:
        recipe = halfway(zoo, target, zoo.model(family))
    engine, checkpoint = target.build(zoo, zoo.model(family), recipe)
    limit = target.activations_kl if recipe.rounds_activations else target.weights_kl
    with open_engine(engine) as runner:
        assert distance(simulated_logits(checkpoint), runner.score(TEXT), target, family) < limit
    stored = Checkpoint(checkpoint)
    if recipe.method.search:
        assert len(set(stored.info.schemes.values())) > 1
        assert sum(path.stat().st_size for path in folder_files(engine).values()) <= recipe.max_mb * 1e6
        return
    for linear in (linear for block in stored.model.blocks for linear in block.modules):
        assert stored.module(linear.module).kind == ("float" if linear.keep_float else STORED_AS.get(name, name))


def expected_logprob(oracle, prompt, continuation):
    logits = torch.tensor(oracle.score(replace(prompt, ids=[*prompt.ids, *continuation])))[len(prompt.ids) - 1 : -1]
    total = logits.log_softmax(-1)[range(len(continuation)), continuation].sum()
    return pytest.approx(float(total), abs=0.02), logits.argmax(-1).tolist() == continuation


@pytest.mark.parametrize(("target", "family"), each(lambda takes: some(takes, "llama", "gemma3_text", "qwen3_5_text")))
def test_logprobs_equal_transformers(zoo, target, family):
    model = zoo.model(family)
    oracle = zoo.original(model)
    cases = [(Prompt(tiny.token_rows([90])[0]), [7, 8])]
    for prompt, (answer,) in zip(PROMPTS, beams(oracle, PROMPTS, GREEDY), strict=True):
        cases += [(prompt, ending) for ending in (answer[:5], answer[:1], [9], *tiny.token_rows([2, 3, 3, 45]))]
    expected = [expected_logprob(oracle, *case) for case in cases]
    assert {greedy for _, greedy in expected} == {True, False}
    with open_engine(target.build(zoo, model)[0]) as runner:
        for scorer in (runner, oracle):
            assert [(one.total, one.greedy) for one in scorer.logprobs(*zip(*cases, strict=True))] == expected


def test_several_end_tokens_end_answers_and_beams_early(zoo, target):
    free_run = zoo.original(zoo.model()).generate(PROMPTS[:2], GREEDY)
    ends = [tiny.END, free_run[0].beams[0][2], free_run[1].beams[0][5]]
    model = zoo.model(eos_token_id=ends)
    oracle = zoo.original(model)
    with open_engine(target.build(zoo, model)[0]) as runner:
        assert len(beams(runner, PROMPTS, GREEDY)[0][0]) <= 3
        for sampling in (GREEDY, *(replace(GREEDY, num_beams=3, length_penalty=p) for p in (0.0, 1.0, 2.0))):
            assert beams(runner, PROMPTS, sampling) == beams(oracle, PROMPTS, sampling)


def test_penalties_and_word_lists_equal_transformers(zoo, target):
    oracle = zoo.original(zoo.model())
    plain = beams(oracle, PROMPTS, GREEDY)
    first, second = plain[0][0], plain[1][0]
    with open_engine(target.build(zoo, zoo.model())[0]) as runner:
        for change in (
            {"repetition_penalty": 1.7},
            {"stop_words": (tuple(first[3:5]),)},
            {"bad_words": ((first[0],), tuple(second[1:3]))},
        ):
            sampling = replace(GREEDY, **change)
            assert beams(runner, PROMPTS, sampling) == beams(oracle, PROMPTS, sampling) != plain


def test_sampling_repeats_under_a_seed(zoo, target):
    sampling = replace(GREEDY, top_k=40, top_p=0.95, temperature=1.5, seed=3)
    with open_engine(target.build(zoo, zoo.model())[0]) as runner:
        first = beams(runner, PROMPTS, sampling)
        assert first == beams(runner, PROMPTS, sampling) != beams(runner, PROMPTS, replace(sampling, seed=40))


def test_streaming_and_step_logits_match_the_answer(zoo, target):
    seen = {}
    with open_engine(target.build(zoo, zoo.model())[0]) as runner:
        streamed = runner.generate(PROMPTS, GREEDY, seen.__setitem__)
        (kept,) = runner.generate(PROMPTS[:1], replace(GREEDY, keep_logits=True))
    assert [seen[index] for index in range(len(PROMPTS))] == [completion.beams[0] for completion in streamed]
    assert kept.logits.argmax(-1).tolist() == kept.beams[0]


def test_two_runners_on_one_folder_keep_separate_state(zoo, target):
    folder = target.build(zoo, zoo.model())[0]
    expected = beams(zoo.original(zoo.model()), PROMPTS[:2], GREEDY)
    with open_engine(folder) as one, open_engine(folder) as other:
        interleaved = []
        (completion,) = one.generate(
            PROMPTS[:1], GREEDY, lambda *_: interleaved.extend(beams(other, PROMPTS[1:2], GREEDY))
        )
    assert completion.beams == expected[0]
    assert interleaved and all(answer == expected[1] for answer in interleaved)


def test_a_sequence_can_fill_the_engine_and_no_more(zoo, target):
    with open_engine(target.build(zoo, zoo.model())[0]) as runner:
        longest = Prompt(tiny.token_rows([runner.limits.max_input_len])[0])
        room = replace(GREEDY, max_new_tokens=runner.limits.max_seq_len - longest.length, ignore_end=True)
        assert beams(runner, [longest], room) == beams(zoo.original(zoo.model()), [longest], room)
        for prompt, sampling, message in (
            (longest, replace(room, max_new_tokens=room.max_new_tokens + 1), "max_seq_len"),
            (Prompt([*longest.ids, 5]), GREEDY, "max_input_len"),
            (Prompt([]), GREEDY, "empty"),
            (Prompt([tiny.VOCAB]), GREEDY, "outside the vocabulary"),
        ):
            with pytest.raises(InputError, match=message):
                runner.generate([prompt], sampling)
        with pytest.raises(UnsupportedError, match="max_beam_width"):
            runner.generate(PROMPTS, replace(GREEDY, num_beams=4))


def test_a_moved_engine_runs_and_a_flipped_byte_is_caught(zoo, target, tmp_path):
    folder = shutil.copytree(target.build(zoo, zoo.model())[0], tmp_path / "déplacé ici")
    with open_engine(folder) as runner:
        assert beams(runner, PROMPTS[:1], GREEDY) == beams(zoo.original(zoo.model()), PROMPTS[:1], GREEDY)
    largest = max((folder / name for name in read_manifest(folder).files), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with pytest.raises(ArtifactError, match=largest.name):
        open_engine(folder)


def adapted_families(takes):
    return some(takes, "llama", "phi3", "gemma4_text", "deepseek_v3", "qwen3_5_moe_text")


@pytest.mark.parametrize(("target", "family"), each(adapted_families))
def test_runtime_adapters_equal_unmerged_peft(zoo, target, family):
    needs(target, "runtime_lora")
    model = zoo.model(family)
    built, other = zoo.adapter(model), zoo.adapter(model, seed=1)
    if (target.engine, family) == ("llama_cpp", "deepseek_v3"):
        with pytest.raises(UnsupportedError, match="no adapter to latent attention"):
            target.build(zoo, model, adapters=(built,))
        return
    folder = target.build(zoo, model, adapters=(built,))[0]
    mixed = [replace(prompt, adapter=uid) for prompt, uid in zip(PROMPTS, (0, -1, 0, -1), strict=True)]
    # That pair measures 0.01, probably since ggml looks GELU up in a table and an adapter enlarges its inputs.
    adapted_tolerance = 0.015 if (target.engine, family) == ("llama_cpp", "gemma4_text") else target.logit_tolerance
    for adapter, lora_dirs in ((built, ()), (other, (other,))):
        oracle = zoo.original(model, [adapter])
        with open_engine(folder, lora_dirs) as runner:
            base, adapted = (runner.score(replace(TEXT, adapter=uid)) for uid in (-1, 0))
            np.testing.assert_allclose(base, oracle.score(TEXT), atol=target.logit_tolerance)
            np.testing.assert_allclose(adapted, oracle.score(replace(TEXT, adapter=0)), atol=adapted_tolerance)
            assert kl(base, adapted) > 0.05
            assert beams(runner, mixed, GREEDY) == beams(oracle, mixed, GREEDY)
            logprobs = runner.logprobs(mixed, [[5, 6, 7]] * len(mixed))
            assert [(one.total, one.greedy) for one in logprobs] == [
                expected_logprob(oracle, prompt, [5, 6, 7]) for prompt in mixed
            ]


@pytest.mark.parametrize("name", ["int4_awq", "int4_gptq"])
@pytest.mark.parametrize(("target", "family"), each(lambda takes: some(takes, "llama", "qwen3_5_moe_text")))
def test_a_runtime_adapter_over_smoothing_equals_the_simulation(zoo, target, family, name):
    needs(target, "runtime_lora")
    if not target.takes.attention_sinks:
        pytest.skip("only engines that step through our loop rescale adapters for AWQ")
    model = zoo.model(family)
    adapter = zoo.adapter(model)
    folder, checkpoint = target.build(zoo, model, recipe_for(name), adapters=(adapter,))
    with open_engine(folder) as runner:
        actual = runner.score(replace(TEXT, adapter=0))
    assert distance(simulated_logits(checkpoint, [adapter]), actual, target, family) < target.weights_kl


@pytest.mark.parametrize(("target", "family"), each(lambda takes: some(takes, "llama", "qwen2_moe")))
def test_a_merged_adapter_equals_unmerged_peft(zoo, target, family):
    model = zoo.model(family)
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "moe" in family else None
    adapter = zoo.adapter(model, target_parameters=experts)
    expected = zoo.original(model, [adapter]).score(replace(TEXT, adapter=0))
    with open_engine(target.build(zoo, model, merged=(adapter,))[0]) as runner:
        rounding = 0 if "float32" in target.takes.dtypes else 0.02  # of the merged weights to 16 bits
        np.testing.assert_allclose(runner.score(TEXT), expected, atol=target.logit_tolerance + rounding)


def test_a_prompt_table_equals_peft_or_is_refused(zoo, target):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(zoo.original(zoo.model()).model, config).eval()
    with torch.no_grad():
        table, expected = tuned.get_prompt(1)[0].numpy(), tuned(input_ids=torch.tensor([TEXT.ids])).logits[0, 3:]
    with open_engine(target.build(zoo, zoo.model())[0]) as runner:
        if not target.takes.prompt_table:
            with pytest.raises(UnsupportedError, match="prompt table"):
                runner.score(replace(TEXT, virtual=table))
            return
        np.testing.assert_allclose(runner.score(replace(TEXT, virtual=table)), expected, atol=target.logit_tolerance)
        tuned_answer, plain_answer = beams(runner, [replace(TEXT, virtual=table), TEXT], GREEDY)
        assert tuned_answer[0][0] == expected[-1].argmax()
        assert plain_answer == beams(runner, [TEXT], GREEDY)[0]


def with_one_attention(model, layer, folder):
    """A copy in which the attention of every other layer adds nothing."""
    shutil.copytree(model, folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "self_attention.dense.weight")) and f".{layer}." not in name:
            tensor.zero_()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "layer"),
    [("llama", 1), ("chatglm", 0), ("smollm3", 2), ("smollm3", 3), ("gemma4_text", 1), ("deepseek_v3", 1)],
)
def test_eviction_equals_a_fresh_pass_over_the_kept_tokens(zoo, target, family, layer, tmp_path):
    """Where one layer attends, a cached key depends on its own token alone, so the two must agree."""
    needs(target, "attention_sinks")
    model = with_one_attention(zoo.model(family), layer, tmp_path / "model")
    oracle, (tokens,) = zoo.original(model), tiny.token_rows([64], seed=5)
    with open_engine(target.build(zoo, model)[0]) as runner:
        stepper, kept = runner.stepper, tokens[:16]
        if (target.engine, family) == ("llama_cpp", "gemma4_text"):
            with pytest.raises(UnsupportedError, match="sliding window"):
                stepper.evict(4, 3)
            return
        stepper.start(1)
        stepper.extend([kept])
        for start in range(16, 64, 3):
            new = tokens[start : start + 3]
            stepper.evict(4, 3)
            kept = kept[:4] + kept[7:] + new
            expected = oracle.score(Prompt(kept))[-3:]
            np.testing.assert_allclose(stepper.extend_scoring(new), expected, atol=target.logit_tolerance)


def test_a_recurrent_state_refuses_eviction_by_name(zoo, target):
    needs(target, "attention_sinks")
    with open_engine(target.build(zoo, zoo.model("lfm2"))[0]) as runner:
        runner.stepper.extend(tiny.token_rows([16]))
        with pytest.raises(UnsupportedError, match="recurrent state"):
            runner.stepper.evict(4, 3)
