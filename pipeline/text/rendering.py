"""Runs a chat template as transformers does, in Jinja's sandbox."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import InputError
from pipeline.text.chats import Message, content_text

_LONGEST_PRODUCT = 1 << 24  # of `text * number`
_READS_PARTS = re.compile(r"""\[['"](text|type)['"]\]|\.text\b|content['"\]]*\s+is\s+(not\s+)?(string|iterable)""")
_READS_NULL = re.compile(r"""content['"\]]*\s+is\s+(not\s+)?none""")
_FORMS: dict[type, re.Pattern[str]] = {str: re.compile(""), list: _READS_PARTS, type(None): _READS_NULL}


def render_chat(template: str, today: datetime, messages: Sequence[Message], **variables: Any) -> str:
    try:
        return _compiled(template).render(messages=fitted(messages, template), strftime_now=today.strftime, **variables)
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"The chat template failed: {error}", "Mend it, or set a prompt template.") from error


def fitted(messages: Sequence[Message], template: str) -> list[Message]:
    """Content in parts, or null, stays so for a template that reads it. Any other would print it as Python does."""
    forms = tuple(form for form, reads in _FORMS.items() if reads.search(template))
    return [
        one if isinstance(one.get("content", ""), forms) else one | {"content": content_text(one)} for one in messages
    ]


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
