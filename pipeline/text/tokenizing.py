"""Turns what users bring, prompts and corpora, into token ids."""

from collections.abc import Iterable

from pipeline.errors import InputError
from pipeline.settings import CorpusSettings
from pipeline.text.chats import Chat, content_text
from pipeline.text.corpus import Document
from pipeline.text.prompts import PromptEntry
from pipeline.text.tokenizer import Encoder, Tokenizer

_CHARS_PER_TOKEN = 64  # more than any tokenizer takes on average


def wants_chat(setting: bool | str, tokenizer: Encoder) -> bool:
    """`setting` is `golden.chat_template`."""
    return bool(tokenizer.chat_template) if setting == "auto" else bool(setting)


def encode_prompt(entry: PromptEntry, tokenizer: Tokenizer, *, chat: bool, special_tokens: bool = True) -> list[int]:
    if entry.ids is not None:
        return entry.ids
    if entry.chat is not None:
        return tokenizer.encode_chat(**entry.chat.plain())
    assert entry.text is not None
    if not entry.text.strip():
        raise InputError(f"{entry.where}: the prompt is empty.", "Write something there, or remove it.")
    if chat:
        return tokenizer.encode_chat([{"role": "user", "content": entry.text}])
    return tokenizer.encode(entry.text, special_tokens=special_tokens)


def pack_windows(
    documents: Iterable[Document], tokenizer: Tokenizer, wanted: CorpusSettings, key: str
) -> list[list[int]]:
    """The first `size` rows of exactly `length` tokens. Documents run on from row to row, so nothing is padded.

    Each row starts once with the tokenizer's prefix (BOS), whether or not a chat template wrote it too.
    """
    prefix = tokenizer.prefix
    room = wanted.length - len(prefix)
    if room < 1:
        raise InputError(f"{key}.length={wanted.length} leaves no room after the start tokens.", "Raise it.")
    stream: list[int] = []
    needed = wanted.size * room
    for document in documents:
        if isinstance(document, str):
            ids = tokenizer.encode(document[: needed * _CHARS_PER_TOKEN] + "\n\n", special_tokens=False)
        else:
            ids = (
                tokenizer.encode_chat(**document.plain(), answer=False)
                if tokenizer.chat_template
                else _plain(document, tokenizer)
            )
        at_row_start = len(stream) % room == 0
        stream += ids[len(prefix) :] if at_row_start and ids[: len(prefix)] == prefix else ids
        if len(stream) >= needed:
            return [prefix + stream[start : start + room] for start in range(0, needed, room)]
    raise InputError(
        f"{wanted.source} has {len(stream)} tokens, but {key}.size={wanted.size} times {key}.length={wanted.length} "
        f"needs {needed}.",
        f"Give more text, or set {key}.size={len(stream) // room}." if len(stream) >= room else "Give more text.",
    )


def _plain(chat: Chat, tokenizer: Tokenizer) -> list[int]:
    text = "".join(f"{message['role'].capitalize()}: {content_text(message)}\n" for message in chat.messages)
    return tokenizer.encode(text + "\n", special_tokens=False)
