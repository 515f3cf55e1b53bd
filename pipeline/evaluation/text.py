"""Holds the tokenizer, the chat template and the end tokens that ship with an engine to the source's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jinja2

from pipeline.errors import InputError
from pipeline.evaluation.findings import faults
from pipeline.evaluation.generation import TEXT
from pipeline.goldens.arrays import Batch, encode_input
from pipeline.results import Finding
from pipeline.text.chats import Message
from pipeline.text.embedded import EmbeddedText
from pipeline.text.tokenizer import Encoder

# Model-written.
_TEXTS = (
    TEXT,
    "",
    " a leading blank, and two at the end  ",
    "UPPER and lower; it's 1234567 parts at $3.50 (or 0x1F%) , isn't it ?",
    "def f(x):\n\tif x:\r\n        return [x,  x]\n\n\n",
    "Où est la façade? Größe, año, cafe\u0301, \ufb01ve, x\u00b2\u00a0km.",
    "Река течёт на север. النهر يجري شمالا. नदी उत्तर की ओर बहती है।",
    "你好，世界。川は北へ流れる。강은 북쪽으로 흐른다. 🙂👍🏽",
)
_QUESTION = {"role": "user", "content": ' Why does the <river> run "north" & not south?\n'}
_CONVERSATIONS: dict[str, list[Message]] = {
    "one question": [_QUESTION],
    "a system message": [{"role": "system", "content": "Answer in one line."}, _QUESTION],
    "a second turn": [_QUESTION, {"role": "assistant", "content": "It runs downhill."}, _QUESTION],
}
_IDS_AT_ONCE = 512
_SHOWN = 60


def check_text(shipped: Encoder, source: Encoder, batches: Sequence[Batch]) -> Iterator[Finding]:
    vocabulary = source.vocabulary()
    ids = sorted(set(vocabulary.values()))
    runs = [ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE)]
    # The vocabulary, spelt out, takes in every special token and nearly every merge.
    spelt = [source.decode(run, special_tokens=True) for run in runs]

    wrong = []
    if changed := sorted(set(vocabulary.items()) ^ set(shipped.vocabulary().items())):
        wrong.append(f"the vocabulary differs from the source's, as at {changed[0][0]!r}")
    for text in (*_TEXTS, *spelt):
        if shipped.encode(text) != source.encode(text):
            wrong.append(f"{text[:_SHOWN]!r} gets other ids than from the source's tokenizer")
    if shipped.encode(TEXT, special_tokens=False) != source.encode(TEXT, special_tokens=False):
        wrong.append("a text without special tokens gets other ids than from the source's tokenizer")
    yield faults("text.ids", wrong, f"texts get the source's ids, over all {len(ids)} tokens")

    wrong = []
    for run in (*map(source.encode, _TEXTS), *runs):
        for special in (False, True):
            ours, theirs = (one.decode(run, special_tokens=special) for one in (shipped, source))
            if ours != theirs:
                wrong.append(f"ids are decoded as {ours[:_SHOWN]!r}, and by the source as {theirs[:_SHOWN]!r}")
    yield faults("text.decoding", wrong, "ids are decoded as the source decodes them")

    wrong = []
    if (shipped.chat_template or None) != (source.chat_template or None):
        wrong.append("the chat template is not the source's")
    for name, messages in _CONVERSATIONS.items() if source.chat_template else ():
        for answer in (True, False):
            ours, theirs = (_outcome(one.encode_chat, messages, answer=answer) for one in (shipped, source))
            if ours != theirs:
                wrong.append(f"a chat with {name} is encoded otherwise than by the source's template")
    sound = (
        "chats are encoded as by the source" if source.chat_template else "there is no chat template, as in the source"
    )
    yield faults("text.template", wrong, sound)

    yield faults("text.goldens", list(_golden_faults(source, batches)), "the goldens' texts and ids agree")


def check_end_ids(engine: Collection[int], source: Collection[int]) -> Finding:
    wrong = []
    if set(engine) != set(source):
        wrong.append(f"answers end at the ids {sorted(engine)}, but the source names {sorted(source)}")
    return faults("text.end_tokens", wrong, f"answers end at the source's ids, {sorted(source)}")


def check_embedded(embedded: EmbeddedText, source: Encoder, end_ids: Sequence[int]) -> Finding:
    wrong = []
    if embedded.encode and embedded.encode(TEXT) != source.encode(TEXT, special_tokens=False):
        wrong.append("the tokenizer in the engine's file splits plain English otherwise than the source's")
    if (embedded.chat_template or None) != (source.chat_template or None):
        wrong.append("the chat template in the engine's file is not the source's")
    # A file has room for one token before a prompt.
    if len(source.encode("")) <= 1 and embedded.empty_prompt != source.encode(""):
        wrong.append("the tokenizer in the engine's file starts a prompt otherwise than the source's")
    special = (token for token in end_ids if not source.decode([token]))
    for token in special:
        text = source.decode([token], special_tokens=True)
        if embedded.encode and text and token not in embedded.encode(text):
            wrong.append(f"the tokenizer in the engine's file splits the special token {text!r}")
    if sum(map(embedded.ends_answers, end_ids)) < min(len(end_ids), embedded.most_end_ids):
        wrong.append("the engine's file lacks an end token of the source")
    return faults("text.embedded", wrong, "the tokenizer and the template in the engine's file are the source's")


def _golden_faults(source: Encoder, batches: Sequence[Batch]) -> Iterator[str]:
    for batch in batches:
        for row, given in enumerate(batch.inputs or ()):
            if _outcome(encode_input, given, source) not in (None, batch.case.prompts[row]):
                yield f"the prompt of {batch.name} row {row} has other ids than the source gives it"
            if [source.decode(beam) for beam in batch.case.answers[row]] != batch.answers[row]:
                yield f"the answer of {batch.name} row {row} is not the text that the source decodes"


def _outcome(encode: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """A template may refuse a conversation, such as one with a system message. Both sides must then refuse it."""
    try:
        return encode(*arguments, **options)
    except (InputError, jinja2.TemplateError, TypeError):
        return "refused"
