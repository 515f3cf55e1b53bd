"""Turns what users bring, prompts and corpora, into token ids."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.settings import CorpusSettings
from pipeline.text.corpus import Document
from pipeline.text.prompts import PromptEntry
from pipeline.text.roles import Role, encode_with_roles
from pipeline.text.tokenizer import Encoder, Tokenizer

_CHARS_PER_TOKEN = 64  # more than any tokenizer takes on average


@dataclass(frozen=True)
class Windows:
    ids: np.ndarray  # int32 [windows, tokens]
    roles: np.ndarray  # int8 [windows, tokens]: the `Role` of each

    @property
    def content(self) -> list[int]:
        """The tokens of all rows in order, without those that any chat would have."""
        return self.ids[self.roles != Role.FIXED].tolist()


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
    documents: Iterable[Document], tokenizer: Tokenizer, wanted: CorpusSettings, key: str, *, takes_fewer: bool = False
) -> Windows:
    """The first `size` rows of exactly `length` tokens. Documents run on from row to row, so nothing is padded.

    Each row starts once with the tokenizer's prefix (BOS), whether or not a chat template wrote it too.
    With `takes_fewer`, a shorter text gives the rows that it fills, and is an error only if it fills none.
    """
    prefix = tokenizer.prefix
    room = wanted.length - len(prefix)
    if room < 1:
        raise InputError(f"{key}.length={wanted.length} leaves no room after the start tokens.", "Raise it.")
    stream: list[int] = []
    roles: list[int] = []
    needed = wanted.size * room
    for document in documents:
        if isinstance(document, str):
            ids = tokenizer.encode(document[: needed * _CHARS_PER_TOKEN] + "\n\n", special_tokens=False)
            own_roles: list[int] = [Role.TEXT] * len(ids)
        else:
            ids, own_roles = encode_with_roles(document, tokenizer)
        at_row_start = len(stream) % room == 0
        first = len(prefix) if at_row_start and ids[: len(prefix)] == prefix else 0
        stream += ids[first:]
        roles += own_roles[first:]
        if len(stream) >= needed:
            break
    size = min(wanted.size, len(stream) // room)
    if takes_fewer and not size:
        raise InputError(
            f"{wanted.source} has {len(stream)} tokens, but one sample of {key}.length={wanted.length} needs {room}.",
            f"Give more text, or lower {key}.length.",
        )
    if size < wanted.size and not takes_fewer:
        raise InputError(
            f"{wanted.source} has {len(stream)} tokens, but {key}.size={wanted.size} times "
            f"{key}.length={wanted.length} needs {needed}.",
            f"Give more text, or set {key}.size={size}." if size else "Give more text.",
        )
    starts = range(0, size * room, room)
    return Windows(
        ids=np.array([prefix + stream[start : start + room] for start in starts], np.int32),
        roles=np.array([[Role.FIXED] * len(prefix) + roles[start : start + room] for start in starts], np.int8),
    )
