"""Tokenizers against the makers' own files, and chat templates against transformers."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from transformers import AutoTokenizer

from pipeline.errors import ConfigError, InputError
from pipeline.specs import TokenizerSettings
from pipeline.text.prompts import read_prompts
from pipeline.text.source_tokenizer import SourceTokenizer
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tokenizer_import import configured_end_ids, configured_tokenizer, import_tokenizer
from pipeline.text.tokenizing import encode_prompt
from tests.support import tiny
from tests.support.editing import edit_json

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


TEXTS = ["a river", " a  river", "Steps:\n\n1. Boil 1234", "\tthe stone’s", "你好"]


def settings(**changes):
    return TokenizerSettings(**{"prompt_template": None, "end_tokens": (), "trust_remote_code": False} | changes)


@pytest.fixture
def folder(zoo, tmp_path):
    return shutil.copytree(zoo.model("qwen2"), tmp_path / "model")


def test_the_makers_rules_are_kept_where_transformers_would_bring_its_own(folder):
    makers = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    makers.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    makers.save(str(folder / "tokenizer.json"))
    expected = [makers.encode(text).ids for text in TEXTS]
    assert AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"] != expected
    for ours in (import_tokenizer(folder), SourceTokenizer(folder, settings())):
        assert list(map(ours.encode, TEXTS)) == expected


def test_a_start_token_that_only_the_config_asks_for_is_added(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", add_bos_token=True)
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a river").ids
    assert import_tokenizer(folder).encode("a river") == [1, *plain]


@pytest.mark.parametrize("blank", [True, False])
def test_a_sentencepiece_file_gives_its_own_ids(zoo, tmp_path, blank):
    folder = shutil.copytree(zoo.model("mistral"), tmp_path / "model")
    proto = sentencepiece_model_pb2.ModelProto.FromString(tiny.sentencepiece_model())
    proto.normalizer_spec.add_dummy_prefix = blank
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    assert list(map(import_tokenizer(folder).encode, TEXTS)) == theirs.encode(TEXTS, add_bos=True)


CALLING = (
    "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    "{% for one in documents or [] %}{{ one.text }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }} {{ m.name }}"
    "{% if m.content is string %}{{ m.content }}{% elif m.content is defined %}{{ m.content[1]['text'] }}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if enable_thinking is false %}no thought{% endif %}"
)


def test_tools_documents_calls_parts_and_variables_reach_the_template_that_is_named_for_them(folder, tmp_path):
    source = AutoTokenizer.from_pretrained(folder)
    source.chat_template = {"default": tiny.CHAT_TEMPLATE, "tool_use": CALLING}
    source.save_pretrained(folder)
    parts = [{"type": "text", "text": "How high"}, {"type": "text", "text": " is the river?"}]
    call = {"type": "function", "function": {"name": "level", "arguments": {"at": "é"}}}
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "level", "content": "seven"},
    ]
    context = {"tools": [{"type": "function", "function": {"name": "level"}}], "documents": [{"text": "a stone"}]}
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": messages} | context))
    configured_tokenizer(folder, settings(template_vars={"enable_thinking": False})).write(tmp_path / "engine")
    shipped = Tokenizer.read(tmp_path / "engine")
    ids = encode_prompt(read_prompts(tmp_path / "prompts.jsonl")[0], shipped, chat=True)
    expected = source.apply_chat_template(messages, tokenize=False, enable_thinking=False, **context)
    assert shipped.decode(ids, special_tokens=True) == expected and expected.endswith("no thought")
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "engine").apply_chat_template(messages, tokenize=False, **context)
        == expected
    )
    assert "How high is the river?" in shipped.render(messages[:1])


def test_named_templates_without_a_default_need_a_choice(here):
    (here.root / "models/tiny/chat_template.jinja").unlink()
    named = [{"name": name, "template": name + tiny.CHAT_TEMPLATE} for name in ("chat", "rag")]
    edit_json(here.root / "models/tiny/tokenizer_config.json", chat_template=named)
    assert "model.prompt_template=chat" in here.refusal()
    here.configure({"model.prompt_template": "rag"})
    here.run_configure()
    assert (
        configured_tokenizer(here.root / "models/tiny", settings(prompt_template="rag")).render(ASK).startswith("rag")
    )


def test_the_token_with_which_a_chosen_template_closes_an_answer_ends_one(folder):
    chosen = settings(prompt_template=tiny.CHAT_TEMPLATE.replace("</s>", "<unk>"))
    assert configured_end_ids(folder, configured_tokenizer(folder, chosen), chosen) == (tiny.END, 0)


@pytest.mark.parametrize("body", ["messages[0].content + 1", "'a' * 10**10", "9 ** (9 ** 9)"])
def test_a_template_that_fails_or_runs_wild_is_named(zoo, body):
    with pytest.raises(InputError, match="The chat template failed"):
        import_tokenizer(zoo.model()).with_template(f"{{{{ {body} }}}}{{{{ messages }}}}").render(ASK)


def test_null_content_is_an_empty_text_for_a_template_that_needs_one(zoo):
    talk = [*ASK, {"role": "assistant", "content": None, "tool_calls": []}]
    expected = AutoTokenizer.from_pretrained(zoo.model()).apply_chat_template([*ASK, talk[1] | {"content": ""}])
    for ours in (import_tokenizer(zoo.model()), SourceTokenizer(zoo.model(), settings())):
        assert ours.encode_chat(talk, answer=False) == expected["input_ids"]
