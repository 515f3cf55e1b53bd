"""llama.cpp's own tokenizer on our files: it gives the original ids, or the build says that it will not."""

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

from pipeline.engines.building import build_engine
from pipeline.engines.opening import open_engine
from pipeline.manifest import read_manifest
from pipeline.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.comparing import GREEDY, PROMPTS, beams
from tests.support.targets import TARGETS
from tests.support.zoo import LIMITS, engine_options

gguf = pytest.importorskip("gguf", reason="needs EXTRAS=llama-cpp")
pytest.importorskip("llama_cpp", reason="needs EXTRAS=llama-cpp")

from pipeline.engines.llama_cpp import vocabulary  # noqa: E402
from pipeline.engines.llama_cpp.library import Model  # noqa: E402

TARGET = TARGETS["llama_cpp"]
# Model-written, and none of the build's own samples.
TEXTS = [
    *tiny.sentences(3, seed=9),
    "We'd count 31415 stones,  then   77 more.\n\n\tDONE!",
    "Ποιος χτίζει; Кто строит? 谁在建造？ 誰が作る？ من يبني؟ कौन बनाता है? 🚂",
    "<s>under the river</s>",
]


def findings(folder):
    return read_manifest(folder).details["tokenizer"]


def assert_same_ids(folder):
    original = Tokenizer.read(folder)
    with Model(folder / "model.gguf", vocab_only=True) as model:
        for text in TEXTS:
            assert model.tokenize(text, special_tokens=False) == original.encode(text, special_tokens=False)


def build_with(zoo, folder, backend):
    tokenizer = Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, tiny.CHAT_TEMPLATE)
    build_engine(TARGET.build(zoo, zoo.model())[1], folder, engine_options("llama_cpp"), LIMITS, tokenizer=tokenizer)
    return findings(folder)


def home_trained(*splitters, **options):
    """Its merges join digits, blanks and apostrophes, so that other splitting rules give other ids."""
    backend = tokenizers.Tokenizer(models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=tiny.VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXTS[3], "the river stone", "2024 1234567"], trainer)
    last = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=not isinstance(splitters[0], pre_tokenizers.Split)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splitters, last])
    return backend


@pytest.mark.parametrize(
    ("family", "kind", "pre", "differences"),
    [
        ("llama", "gpt2", "gpt-2", []),
        # Qwen composes accents with their letters first (NFC), which llama.cpp's BPE cannot do.
        ("qwen2", "gpt2", "qwen2", ["combining marks"]),
        ("mistral", "llama", "default", []),
        # A GGUF file can ask for one start token, and ChatGLM has two. Its chat template writes both.
        ("chatglm", "llama", "default", ["the special tokens put around a plain prompt"]),
    ],
)
def test_the_families_tokenizers_give_the_original_ids(zoo, family, kind, pre, differences):
    model = zoo.with_familys_tokenizer(family) if family == "qwen2" else zoo.model(family)
    folder = TARGET.build(zoo, model)[0]
    assert findings(folder) == {"model": kind, "pre": pre, "differs_on": differences}
    assert_same_ids(folder)
    fields = gguf.GGUFReader(folder / "model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == Tokenizer.read(folder).chat_template


@pytest.mark.parametrize(("rules", "pre"), list(vocabulary._PRE_TOKENIZERS.items())[1:], ids=lambda x: str(x)[:9])
def test_each_named_rule_splits_in_llama_cpp_as_it_does_here(zoo, tmp_path, rules, pre):
    patterns, whole_words = rules
    splitters = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns)
    backend = home_trained(
        *[pre_tokenizers.Digits(True)] if "digits" in patterns else splitters, ignore_merges=whole_words
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    assert build_with(zoo, tmp_path, backend) == {"model": "gpt2", "pre": pre, "differs_on": []}
    assert_same_ids(tmp_path)


def test_the_build_says_when_a_home_trained_bpe_will_differ(zoo, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(vocabulary.log, "warning", lambda message, *values: warnings.append(message % values))
    found = build_with(zoo, tmp_path / "rules", home_trained(pre_tokenizers.Split(Regex(r"\S\S?"), "isolated")))
    assert found["pre"] is None and "splitting rules" in found["differs_on"][0] and "numbers" in found["differs_on"]
    with pytest.raises(AssertionError):
        assert_same_ids(tmp_path / "rules")
    backend = home_trained(pre_tokenizers.Digits(True))
    backend.normalizer = normalizers.Lowercase()
    assert "English" in build_with(zoo, tmp_path / "lower", backend)["differs_on"]
    assert len(warnings) == 2 and all("will differ from the original" in warning for warning in warnings)


def test_a_tokenizer_that_gguf_cannot_hold_is_left_out_and_the_engine_runs(zoo, tmp_path):
    words = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "Hello"])}
    found = build_with(zoo, tmp_path, tokenizers.Tokenizer(models.WordLevel(words, "<unk>")))
    assert found["model"] == "none" and "no vocabulary" in found["differs_on"][0]
    with open_engine(tmp_path) as runner:
        assert beams(runner, PROMPTS[:1], GREEDY) == beams(zoo.original(zoo.model()), PROMPTS[:1], GREEDY)


def test_phi3s_special_tokens_swallow_the_white_space_after_them(zoo, tmp_path):
    backend = Tokenizer.read(TARGET.build(zoo, zoo.model("phi3"))[0]).backend
    backend.add_special_tokens(["<|endoftext|>", AddedToken("</s>", rstrip=True, normalized=False)])
    assert backend.encode("a</s>\n b").ids == backend.encode("a</s>b").ids
    assert build_with(zoo, tmp_path, backend)["differs_on"] == []


def test_every_end_token_ends_an_answer_or_is_named(zoo):
    folder = TARGET.build(zoo, zoo.model(eos_token_id=[40, tiny.END, 41, 42, 43]))[0]
    with Model(folder / "model.gguf", vocab_only=True) as model:
        assert [token for token in range(tiny.VOCAB) if model.ends_answers(token)] == [tiny.END, 40, 41, 42]
    assert findings(folder)["differs_on"] == ["the end token 43"]
