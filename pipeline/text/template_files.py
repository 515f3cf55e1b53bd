"""What a tokenizer's files say of its chat templates and its end token, read without transformers."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.files import read_object
from pipeline.sources.repository import NAMED_TEMPLATES
from pipeline.text.reading import read_text
from pipeline.text.tokenizer import split_templates

_LIMIT_MB = 4


def text_settings(names: Collection[str], path: Callable[[str], Path]) -> dict[str, Any]:
    """`eos_token`, and `templates` by name. Files of templates win over those in the config, as in transformers."""
    config = read_object(path("tokenizer_config.json")) if "tokenizer_config.json" in names else {}
    files = {Path(name).stem: name for name in names if name.startswith(f"{NAMED_TEMPLATES}/")}
    files |= {"default": "chat_template.jinja"} if "chat_template.jinja" in names else {}
    given = {key: read_text(path(name), _LIMIT_MB) for key, name in files.items()} or config.get("chat_template")
    try:
        default, others = split_templates(given)
        templates = {name: text.strip() for name, text in ({"default": default} | others).items() if text}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path('tokenizer_config.json')}: chat_template is no text, and no list of named templates.",
            "Mend it, or save the tokenizer again.",
        ) from error
    end = config.get("eos_token")
    return {"eos_token": end.get("content") if isinstance(end, dict) else end, "templates": templates}
