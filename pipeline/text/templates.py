"""Prompt formats for models that ship no chat template, and variables for any template."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.errors import ConfigError

_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
TEMPLATES = {
    "vicuna": (
        "{% if messages[0].role == 'system' %}{{ messages[0].content }}"
        "{% else %}" + _VICUNA_SYSTEM + "{% endif %} {% for m in messages %}"
        "{% if m.role == 'user' %}USER: {{ m.content }} ASSISTANT:"
        "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "chatglm2": (
        "[gMASK]<sop>{% for m in messages %}{% if m.role == 'user' %}"
        "{{ '[Round ' ~ (loop.index0 // 2 + 1) ~ ']\\n\\n问：' + m.content + '\\n\\n答：' }}"
        "{% elif m.role == 'assistant' %}{{ m.content + '\\n\\n' }}{% endif %}{% endfor %}"
    ),
    "chatglm3": (
        "[gMASK]<sop>{% for m in messages %}{{ '<|' + m.role + '|>\\n ' + m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
}
PLACEHOLDER = "{input_text}"


def prompt_template(given: str, prefix: str = "") -> str:
    """The Jinja source for a named format, a Jinja template, or a format string around `{input_text}`.

    Vicuna's format and a format string say nothing of special tokens, so they get `prefix`: the text of those that
    start any input.
    """
    prefix = "{{ " + json.dumps(prefix, ensure_ascii=False) + " }}" if prefix else ""
    if given in TEMPLATES:
        return prefix * (given == "vicuna") + TEMPLATES[given]
    given = re.sub(r"\{\{\s*input_text\s*\}\}", PLACEHOLDER, given)
    if PLACEHOLDER in given:
        turn = " + m.content + ".join(json.dumps(part, ensure_ascii=False) for part in given.split(PLACEHOLDER))
        return (
            prefix + "{% for m in messages %}{% if m.role == 'user' %}{{ " + turn + " }}"
            "{% else %}{{ m.content + '\\n' }}{% endif %}{% endfor %}"
        )
    if ("{%" in given or "{{" in given) and "messages" in given:
        return given
    raise ConfigError(
        f"The prompt template {given!r} is unknown.",
        f"Use one of {', '.join(TEMPLATES)}, a text with {PLACEHOLDER} in it, or Jinja over `messages`.",
    )


def check_variables(variables: Mapping[str, Any] | None) -> None:
    for name in variables or ():
        if not name.isidentifier() or name in ("messages", "add_generation_prompt"):
            raise ConfigError(f"model.template_vars cannot set {name!r}.", "Name a variable that the template reads.")


def with_variables(template: str, variables: Mapping[str, Any] | None) -> str:
    """They become the template's own defaults, so they hold in any program that serves it."""
    defaults = (
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}"
        for name, value in sorted((variables or {}).items())
    )
    # Jinja drops a newline after a block, and that must not be the template's first.
    return "".join(defaults) + "\n" + template if variables else template
