"""Conversations, in the shapes that data sets have them: `messages`, ShareGPT, Alpaca, and prompt with completion."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from pipeline.errors import InputError

Message = dict[str, Any]
TURN_KEYS = ("messages", "conversations", "conversation")
CHAT_KEYS = (*TURN_KEYS, "instruction", "prompt")  # each marks a record as one of these shapes
CONTEXT_KEYS = ("system", "input", "history", "tools", "documents")
_ANSWER_KEYS = ("completion", "output", "response")
_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_TURNS = 'Write [{"role": "user", "content": "..."}], or ShareGPT\'s [{"from": "human", "value": "..."}].'


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    documents: list[Any] | None = None

    @classmethod
    def asking(cls, question: str) -> Self:
        return cls([{"role": "user", "content": question}])

    def plain(self) -> dict[str, Any]:
        """The arguments of `Tokenizer.encode_chat`."""
        return {key: value for key, value in vars(self).items() if value}

    def unanswered(self) -> Self:
        """Without the assistant's last answer, which a training record ends with."""
        messages = list(self.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return replace(self, messages=messages)


def as_chat(where: str, record: dict[str, Any], column: str | None = None) -> Chat | None:
    """None if the record has none of the shapes. `column` names the key that has the turns."""
    key = column or next((key for key in CHAT_KEYS if record.get(key)), None)
    if key is None:
        return None
    if key in ("instruction", "prompt") and isinstance(record[key], str):
        question = "\n".join(_text(where, record, part) for part in (key, "input") if record.get(part))
        messages = [*_history(where, record), {"role": "user", "content": question}]
    else:
        messages = _messages(where, key, record[key])
    if key not in TURN_KEYS and (answer := next((one for one in _ANSWER_KEYS if record.get(one)), None)):
        as_turns = isinstance(record[answer], list)
        messages += _messages(where, answer, record[answer]) if as_turns else [_answer(_text(where, record, answer))]
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(where, record, "system")})
    return Chat(messages, *(_objects(where, part, record.get(part)) for part in ("tools", "documents")))


def content_text(message: Message) -> str:
    content = message["content"]
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def decoded(where: str, key: str, value: Any) -> Any:
    """A table holds a list or an object as JSON in a text, and so do many data sets."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: `{key}` is a text, and not JSON.", "Write it as JSON, with double quotes."
        ) from error


def _text(where: str, record: dict[str, Any], key: str) -> str:
    if type(record[key]) not in (str, int, float):
        raise InputError(f"{where}: `{key}` is no text.", "Give one text, in quotes.")
    return str(record[key])


def _answer(content: str | None) -> Message:
    return {"role": "assistant", "content": content}


def _history(where: str, record: dict[str, Any]) -> list[Message]:
    pairs = decoded(where, "history", record.get("history") or [])
    if not isinstance(pairs, list) or any(
        not isinstance(pair, list) or list(map(type, pair)) != [str, str] for pair in pairs
    ):
        raise InputError(f"{where}: `history` is no list of pairs.", 'Write [["a question", "its answer"]].')
    return [message for asked, said in pairs for message in ({"role": "user", "content": asked}, _answer(said))]


def _objects(where: str, key: str, value: Any) -> list[Any] | None:
    items = decoded(where, key, value or [])
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{where}: `{key}` is no list of objects.", "Write it as the chat template takes it.")
    return items or None


def _messages(where: str, key: str, value: Any) -> list[Message]:
    turns = decoded(where, key, value)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise InputError(f"{where}: `{key}` is not a conversation.", _TURNS)
    return [_message(where, key, turn) for turn in turns]


def _message(where: str, key: str, turn: dict[str, Any]) -> Message:
    """All of its keys reach the template, except those that a table has filled with null. `content` stays."""
    message = {name: value for name, value in turn.items() if value is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    if role == "function_call":  # ShareGPT's turn for tool calls
        calls = decoded(where, "function_call", content)
        return _answer(None) | {
            "tool_calls": [
                {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
            ]
        }
    if not isinstance(role, str) or not (
        isinstance(content, str | list) or (content is None and "tool_calls" in message)
    ):
        raise InputError(f"{where}: `{key}` is not a conversation: a turn lacks its role or its text.", _TURNS)
    for part in content if isinstance(content, list) else ():
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise InputError(
                f"{where}: `{key}` has a part that is no text, such as an image.", "Only text is built; remove it."
            )
    return message | {"role": _role(role, _SHAREGPT_ROLES if "from" in turn else {}), "content": content}


def _role(typed: str, synonyms: dict[str, str]) -> str:
    """Templates drop a turn of `User`, since they know only `user`. A role of a template's own stays as it is."""
    name = typed.strip().lower()
    return name if name in _ROLES else synonyms.get(name, typed)
