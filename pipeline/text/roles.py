"""Who wrote each token of a chat.

Few chat templates mark the assistant's text, and many trim or rewrite what they are given. So a turn is found by
rendering the chat again with a placeholder for it: it lies where the two renderings differ.
"""

import os
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum

import numpy as np

from pipeline.errors import InputError
from pipeline.text.chats import Chat, Message, content_text
from pipeline.text.tokenizer import Tokenizer

_PLACEHOLDER = "\U0010fffd"  # for private use, so that no turn starts or ends with it
_SYSTEM_ROLES = ("system", "developer")


class Role(IntEnum):
    FIXED = 0  # what chats have in common: the template's own text, a system prompt, descriptions of tools
    TEXT = 1  # a plain document, or the turn of a user or a tool
    ASSISTANT = 2  # an answer, with its reasoning, its tool calls and the special token that ends it


def encode_with_roles(chat: Chat, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids of a whole chat, and the `Role` of each. A token that is partly in a turn belongs to it."""
    text = _render(chat, tokenizer)
    ids = tokenizer.encode(text, special_tokens=False)
    starts, stops = np.reshape(tokenizer.offsets(text), (-1, 2)).T
    roles = np.full(len(ids), Role.FIXED)
    for index, message in enumerate(chat.messages):
        if message["role"] in _SYSTEM_ROLES:
            continue
        start, stop = _span(chat, index, text, tokenizer)
        inside = np.flatnonzero((stops > start) & (starts < stop))
        if start == stop or not len(inside):
            continue
        if message["role"] != "assistant":
            roles[inside] = Role.TEXT
            continue
        roles[inside] = Role.ASSISTANT
        for position in range(inside[-1] + 1, len(ids)):
            # Llama 2 has a blank between an answer and its end token.
            if text[starts[position] : stops[position]].strip(" "):
                if not tokenizer.decode([ids[position]]):  # as only a special token does
                    roles[inside[-1] : position + 1] = Role.ASSISTANT
                break
    return ids, roles.tolist()


def _render(chat: Chat, tokenizer: Tokenizer) -> str:
    if tokenizer.chat_template:
        return tokenizer.render(**chat.plain(), answer=False)
    return "".join(f"{message['role'].capitalize()}: {content_text(message)}\n" for message in chat.messages) + "\n"


def _span(chat: Chat, index: int, text: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """The characters of `text` that one turn gave. There are none if the template drops it."""
    for stand_in in _stand_ins(chat.messages[index]):
        messages = [*chat.messages[:index], stand_in, *chat.messages[index + 1 :]]
        with suppress(InputError):
            other = _render(replace(chat, messages=messages), tokenizer)
            start = _shared_start(text, other)
            return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])
    return 0, 0


def _stand_ins(message: Message) -> list[Message]:
    """First without its tool calls and reasoning. Some templates refuse that, if a tool's result follows."""
    whole = message | {"content": _PLACEHOLDER}
    return [{"role": "assistant", "content": _PLACEHOLDER}, whole] if message["role"] == "assistant" else [whole]


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
