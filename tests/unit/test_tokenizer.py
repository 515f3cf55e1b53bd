"""Templates and word lists on SentencePiece vocabularies, against SentencePiece itself."""

import shutil

import pytest
import sentencepiece

from pipeline.errors import ConfigError
from pipeline.specs import TokenizerSettings
from pipeline.text.source_tokenizer import SourceTokenizer
from pipeline.text.tokenizer_import import import_tokenizer
from tests.support import tiny

ASK = [{"role": "user", "content": "a river"}]


@pytest.fixture(params=["through transformers", "from the model file"])
def tokenizer(request, zoo, tmp_path):
    """As Vicuna ships it: a Llama with only `tokenizer.model`."""
    folder = shutil.copytree(zoo.model("phi3"), tmp_path / "vicuna")
    shutil.copy(zoo.model() / "config.json", folder)
    return import_tokenizer(folder, vocab_file=folder / "tokenizer.model" if "file" in request.param else None)


@pytest.fixture
def pieces():
    return sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model())


def test_a_template_without_special_tokens_is_encoded_as_its_plain_text(tokenizer, pieces):
    for template in ("The {input_text} runs", "The {{ input_text }} runs"):
        assert tokenizer.with_template(template).encode_chat(ASK) == [1, *pieces.encode("The a river runs")]
    talk = [{"role": "system", "content": "The stone"}, *ASK]
    expected = [1, *pieces.encode("The stone USER: a river ASSISTANT:")]
    assert tokenizer.with_template("vicuna").encode_chat(talk) == expected
    with pytest.raises(ConfigError, match="messages"):
        tokenizer.with_template("Q: {{ prompt }}")


def test_a_word_is_encoded_as_it_is_inside_a_text(tokenizer, pieces):
    for word in ("\n", " river", "."):
        assert pieces.encode("stone") + tokenizer.encode_within(word) == pieces.encode("stone" + word)


def test_user_defined_pieces_stay_whole(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.sentences(50)),
        model_prefix=str(tmp_path / "own"),
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        user_defined_symbols=["<br>", "(*)"],
        minloglevel=2,
    )
    ours = import_tokenizer(tmp_path, vocab_file=tmp_path / "own.model")
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "own.model"))
    for text in ("a<br>river (*) the stone", "<br><br>", "the <b>"):
        assert ours.encode(text, special_tokens=False) == theirs.encode(text)


def test_a_template_that_tells_the_date_gives_one_day_here_and_under_transformers(zoo):
    template = "{{ strftime_now('%d %B %Y') }}: {{ messages[0].content }}"
    settings = TokenizerSettings(prompt_template=template, end_tokens=(), trust_remote_code=False)
    ours = import_tokenizer(zoo.model()).with_template(template)
    expected = ours.encode("01 January 2026: a river")
    assert ours.encode_chat(ASK) == SourceTokenizer(zoo.model(), settings).encode_chat(ASK) == expected
