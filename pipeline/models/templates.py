"""Prompt formats for models that ship no chat template."""

import json

from pipeline.errors import ConfigError

_VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
TEMPLATES = {
    "vicuna": (
        "{{ bos_token }}{% if messages[0].role == 'system' %}{{ messages[0].content }}"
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

    A format string says nothing of special tokens, so it gets `prefix`: the text of those that start any input.
    """
    if given in TEMPLATES:
        return TEMPLATES[given]
    if PLACEHOLDER in given:
        turn = " + m.content + ".join(json.dumps(part, ensure_ascii=False) for part in given.split(PLACEHOLDER))
        return (
            prefix + "{% for m in messages %}{% if m.role == 'user' %}{{ " + turn + " }}"
            "{% else %}{{ m.content + '\\n' }}{% endif %}{% endfor %}"
        )
    if "{%" in given or "{{" in given:
        return given
    raise ConfigError(
        f"The prompt template {given!r} is unknown.",
        f"Use one of {', '.join(TEMPLATES)}, a text with {PLACEHOLDER} in it, or a Jinja chat template.",
    )
