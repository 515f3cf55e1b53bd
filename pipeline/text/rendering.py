"""Runs a chat template as transformers does, in Jinja's sandbox."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn, TypeVar

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import InputError
from pipeline.text.chats import Message, content_text

_LONGEST_PRODUCT = 1 << 24  # of `text * number`
_READS_PARTS = re.compile(r"""\[['"](text|type)['"]\]|\.text\b|content['"\]]*\s+is\s+(not\s+)?(string|iterable)""")
T = TypeVar("T")


def render_chat(template: str, today: datetime, messages: Sequence[Message], **variables: Any) -> str:
    def render(given: list[Message]) -> str:
        return _compiled(template).render(messages=given, strftime_now=today.strftime, **variables)

    try:
        return render_fitted(render, messages, template)
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"The chat template failed: {error}", "Mend it, or set a prompt template.") from error


def render_fitted(render: Callable[[list[Message]], T], messages: Sequence[Message], template: str) -> T:
    """Content in parts is joined for a template that would print it as Python does. Null content is left out, as in
    transformers, or made an empty text for a template that cannot do without."""
    given = [{key: value for key, value in message.items() if value is not None} for message in messages]
    if not _READS_PARTS.search(template):
        given = [message | {"content": content_text(message)} if "content" in message else message for message in given]
    try:
        return render(given)
    except (jinja2.UndefinedError, TypeError):
        return render([{"content": ""} | message for message in given])


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Otherwise a few characters could take all memory or time."""
        if operator == "**":
            too_large = right > 64
        else:
            too_large = any(
                isinstance(row, Sequence) and len(row) * count > _LONGEST_PRODUCT
                for row, count in ((left, right), (right, left))
            )
        if too_large:
            _refuse(f"the result of its `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


@cache
def _compiled(template: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    # `generation` blocks only mark spans for training.
    return sandbox.from_string(
        re.sub(r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if 1"), template)
    )


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
