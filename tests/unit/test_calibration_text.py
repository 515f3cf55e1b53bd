"""How much calibration text is used, the warnings about it, and which tokens are the assistant's."""

import json
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoTokenizer

from pipeline.errors import InputError
from pipeline.formats import Quantization
from pipeline.settings import CorpusSettings
from pipeline.specs import TokenizeSpec
from pipeline.stages import tokenize
from pipeline.text.calibration import overlap_share
from pipeline.text.chats import Chat
from pipeline.text.corpus import file_documents
from pipeline.text.roles import Role, encode_with_roles
from pipeline.text.tokenizer_import import import_tokenizer
from pipeline.text.tokenizing import pack_windows
from pipeline.workspace import ASSISTANT_MASK, CALIBRATION_TOKENS, EVALUATION_TOKENS, MODEL, TEXT_WARNINGS, UNNAMED
from tests.support import tiny
from tests.support.project import ROOT

AUTO = {"quantize.calib.size": "auto", "quantize.calib.length": "auto"}
TALK = [
    {"role": "system", "content": "Be quiet."},
    {"role": "user", "content": "the river"},
    {"role": "assistant", "content": "the river"},
    {"role": "user", "content": "why north, 北?"},
    {"role": "assistant", "content": " assistant\n石 seven "},
]
# Each has the marks from which transformers makes its own mask. We ignore them.
MARKED = {
    "chatml": (
        "{% for m in messages %}{{ '<s>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content + '</s>' }}{% endgeneration %}"
        "{% else %}{{ m.content + '</s>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    ),
    "trimmed, with a blank before the end": (
        "{% for m in messages[1:] %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content | trim + ' </s>' }}{% endgeneration %}"
        "{% else %}{{ '<s>[INST] ' + (messages[0].content if loop.first else '') + m.content + ' [/INST]' }}"
        "{% endif %}{% endfor %}"
    ),
    "only the last answer is kept": (
        "{% for m in messages %}{{ m.role + ':\\n' }}{% if m.role != 'assistant' %}{{ m.content }}{% elif loop.last %}"
        "{% generation %}{{ m.content | upper | trim }}{% endgeneration %}{% endif %}{{ '\\n' }}{% endfor %}"
    ),
}


@pytest.fixture(scope="module")
def tokenizer(zoo):
    return import_tokenizer(zoo.model())


def written_by(role, chat, tokenizer):
    ids, roles = encode_with_roles(chat, tokenizer)
    return tokenizer.decode(np.array(ids)[np.array(roles) == role], special_tokens=True)


@pytest.mark.parametrize("name", MARKED)
def test_the_assistants_tokens_are_those_that_transformers_marks(zoo, tokenizer, name):
    expected = AutoTokenizer.from_pretrained(zoo.model()).apply_chat_template(
        TALK, chat_template=MARKED[name], return_dict=True, return_assistant_tokens_mask=True
    )
    unmarked = MARKED[name].replace("{% generation %}", "").replace("{% endgeneration %}", "")
    ids, roles = encode_with_roles(Chat(TALK), tokenizer.with_template(unmarked))
    assert ids == expected["input_ids"]
    assert [int(role == Role.ASSISTANT) for role in roles] == expected["assistant_masks"]


def test_without_a_template_the_turns_are_found_in_the_plain_form(tokenizer):
    plain = replace(tokenizer, chat_template=None)
    assert written_by(Role.ASSISTANT, Chat(TALK[:3]), plain).strip() == "the river"
    assert written_by(Role.FIXED, Chat(TALK[:3]), plain).split() == ["System:", "Be", "quiet.", "User:", "Assistant:"]


def test_a_tool_call_is_the_assistants_and_its_result_is_not(tokenizer):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ '<s>' + m.role + '\\n' }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}</s>{% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "light"}}]}
    chat = Chat([TALK[1], call, {"role": "tool", "content": "cold"}], tools=[{"name": "light"}])
    assert written_by(Role.ASSISTANT, chat, tokenizer.with_template(template)) == "light</s>"
    assert written_by(Role.TEXT, chat, tokenizer.with_template(template)) == "the rivercold"

    strict = "{% if not messages[1].tool_calls %}{{ raise_exception('no call') }}{% endif %}" + template
    assert written_by(Role.TEXT, chat, tokenizer.with_template(strict)) == "the rivercold"


def test_roles_stay_with_their_tokens_across_rows_and_start_tokens(zoo):
    tokenizer = import_tokenizer(zoo.model("chatglm")).with_template("chatglm3")
    documents = [Chat([TALK[1], {"role": "assistant", "content": "cold stone"}]), "why north"] * 9
    windows = pack_windows(documents, tokenizer, CorpusSettings(source="a", column="text", size=9, length=7), "key")
    assert (windows.roles[:, :2] == Role.FIXED).all()
    answers = tokenizer.decode(windows.ids[windows.roles == Role.ASSISTANT]).split()
    assert len(answers) > 2 and set(answers) == {"cold", "stone"}


def test_the_overlap_is_the_share_of_tokens_in_long_shared_runs():
    evaluation = list(range(200))
    assert overlap_share([*range(10, 40), -1, *range(100, 115), -1, *range(180, 200)], evaluation) == 50 / 200
    assert overlap_share(evaluation, evaluation) == 1
    assert overlap_share(evaluation, []) == 0


def test_the_shipped_texts_have_no_passage_in_common():
    def words(name):
        documents = file_documents(ROOT / f"conf/data/{name}.jsonl", "text")
        return [hash(word) for document in documents for word in str(document).split()]

    assert overlap_share(words("calibration"), words("evaluation")) == 0


@pytest.fixture
def tokenized(here, caplog):
    """Runs the stage with these settings, and gives the shape of the calibration tokens and the warnings."""
    shutil.copytree("models/tiny", MODEL)
    here.write("conf/data/tiny-calibration.txt", "\n\n".join(tiny.sentences(600, seed=1)))
    here.write("conf/data/tiny-evaluation.txt", "\n\n".join(tiny.sentences(60, seed=2)))

    def run(values):
        here.configure(values)
        here.run_configure()
        tokenize.run(TokenizeSpec.read("tokenize"), UNNAMED)
        warnings = here.json(TEXT_WARNINGS)
        assert all(warning in caplog.text for warning in warnings)
        return np.load(CALIBRATION_TOKENS).shape, "\n".join(warnings)

    return run


def test_auto_is_the_shape_of_the_method_within_the_models_positions(here, tokenized, monkeypatch):
    assert tokenized(AUTO) == ((16, 128), "")
    monkeypatch.setattr(Quantization, "calibration_shape", (3, 100_000))
    assert tokenized(AUTO) == ((3, here.json("models/tiny/config.json")["max_position_embeddings"]), "")


def test_a_short_text_is_used_as_far_as_it_goes_unless_the_size_is_given(here, tokenized, tokenizer):
    for count, severe in ((100, False), (20, True)):
        sentences = tiny.sentences(count, seed=1)
        here.write("conf/data/tiny-calibration.txt", "\n\n".join(sentences))
        rows = sum(len(tokenizer.encode(sentence + "\n\n")) for sentence in sentences) // 128
        shape, warning = tokenized(AUTO)
        assert shape == (rows, 128) and f"only {rows} of 16 samples" in warning
        assert ("fewer than half of the 2048" in warning) == severe
    with pytest.raises(InputError, match=r"quantize.calib.size=16 times quantize.calib.length=128 needs 2048"):
        tokenized({"quantize.calib.size": 16})
    here.write("conf/data/tiny-calibration.txt", "the river")
    with pytest.raises(InputError, match="one sample"):
        tokenized(AUTO)


def test_a_given_size_gets_a_warning_below_half_of_what_the_method_wants(tokenized):
    assert tokenized(AUTO | {"quantize.calib.size": 8}) == ((8, 128), "")
    shape, warning = tokenized({"quantize.calib.size": 7})
    assert shape == (7, 128) and "896 tokens" in warning and "Raise quantize.calib.size" in warning


def test_records_that_another_file_repeats_in_another_order_get_a_warning(here, tokenized):
    paragraphs = [" ".join(tiny.sentences(4, seed=seed)) for seed in range(100, 200)]
    here.write("conf/data/tiny-calibration.txt", "\n\n".join(paragraphs))
    here.write("conf/data/tiny-evaluation.txt", "\n\n".join(random.Random(0).sample(paragraphs[:15], 15)))
    # Only the record that the last window cuts off can be too short for a run.
    assert re.match(r"(9[4-9]|100)% of the evaluation text", tokenized(AUTO)[1])


def test_a_shared_system_prompt_and_template_are_no_overlap_but_shared_turns_are(here, tokenized):
    def write_chats(name, seed):
        system = {"role": "system", "content": " ".join(tiny.sentences(3, seed=9))}
        turns = iter(tiny.sentences(200, seed=seed))
        chats = (
            [system, {"role": "user", "content": asked}, {"role": "assistant", "content": said}]
            for asked, said in zip(turns, turns, strict=True)
        )
        here.write(f"conf/data/tiny-{name}.txt", "\n".join(json.dumps({"messages": chat}) for chat in chats))

    wordy = {"model.prompt_template": "{{ 'A long preamble, which every chat has.' }}" + tiny.CHAT_TEMPLATE}
    write_chats("calibration", 1)
    write_chats("evaluation", 2)
    assert tokenized(AUTO | wordy)[1] == ""
    assert np.load(ASSISTANT_MASK).any()
    write_chats("evaluation", 1)
    assert tokenized({})[1].startswith("100%")


def test_inlined_stages_keep_the_two_texts_apart(here):
    spec = TokenizeSpec.read("tokenize")
    assert spec.only_for([CALIBRATION_TOKENS]).evaluation is None
    assert spec.only_for([EVALUATION_TOKENS, ASSISTANT_MASK]).demand is None
    assert spec.only_for([TEXT_WARNINGS]) == spec
    assert replace(spec, calibration=None).only_for([TEXT_WARNINGS]).evaluation is None
