"""Text to ids and back, from the files that an engine folder carries. Needs neither torch nor transformers."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import InputError
from pipeline.files import read_json, write_json, write_text
from pipeline.text.templates import prompt_template

Message = dict[str, str]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
TEMPLATE_DATE = datetime(2026, 1, 1)  # what a chat template takes for today, which would change the goldens every night
_PLAIN_TEMPLATE = "USER: {input_text}\n\nASSISTANT:"


class Encoder(Protocol):
    """What our `Tokenizer` has in common with the source's own."""

    chat_template: str | None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]: ...
    def encode_chat(self, messages: Sequence[Message], *, answer: bool = True) -> list[int]: ...
    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...
    def vocabulary(self) -> dict[str, int]: ...


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, special: dict[str, str], chat_template: str | None) -> None:
        """`special` maps `bos_token`, `eos_token` and their kind to the text of each."""
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.special = special
        self.chat_template = chat_template

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read what `write` wrote. For a model as its makers ship it, use `tokenizer_import.import_tokenizer`."""
        config = read_json(folder / "tokenizer_config.json")
        special = {key: value for key, value in config.items() if key.endswith("_token")}
        return cls(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), special, config.get("chat_template"))

    def write(self, folder: Path) -> None:
        """In a form that transformers 4 and 5 both load."""
        write_text(folder / "tokenizer.json", self.backend.to_str())
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **self.special}
        template = {"chat_template": self.chat_template} if self.chat_template else {}
        write_json(folder / "tokenizer_config.json", config | template)

    def with_template(self, given: str | None) -> "Tokenizer":
        """With a prompt template (see `templates.prompt_template`) in place of its own, if one is given."""
        if not given:
            return self
        prefix = "".join(self.backend.id_to_token(token) or "" for token in self.prefix)
        # SentencePiece puts a blank before a text, but some of its ports do not when a special token comes first.
        joined = self.encode(f"{prefix}A", special_tokens=False)
        spaced = self.encode(f"{prefix} A", special_tokens=False)
        if prefix and joined != spaced and spaced == self.encode("A"):
            prefix += " "
        return Tokenizer(self.backend, self.special, prompt_template(given, prefix))

    def for_chat(self) -> "Tokenizer":
        """With a plain template, if the model has none."""
        return self if self.chat_template else self.with_template(_PLAIN_TEMPLATE)

    def special_id(self, kind: str) -> int | None:
        return self.backend.token_to_id(self.special[kind]) if kind in self.special else None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_within(self, text: str) -> list[int]:
        """As it is encoded in the middle of a text: without the blank that SentencePiece puts at the start."""
        anchor, whole = (self.encode(part, special_tokens=False) for part in ("\n", "\n" + text))
        return whole[len(anchor) :] if whole[: len(anchor)] == anchor else self.encode(text, special_tokens=False)

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    @cached_property
    def prefix(self) -> list[int]:
        """What `encode` puts before any text: BOS, or nothing, or ChatGLM's two tokens."""
        probe = self.backend.encode("a")
        return probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []

    def render(self, messages: Sequence[Message], *, answer: bool = True) -> str:
        """The conversation in the model's format; with `answer`, up to where the assistant speaks."""
        try:
            return self._template.render(messages=list(messages), add_generation_prompt=answer, **self.special)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template failed: {error}", "Mend it, or set a prompt template.") from error

    def encode_chat(self, messages: Sequence[Message], *, answer: bool = True) -> list[int]:
        """The template writes its own special tokens, so the tokenizer adds none."""
        return self.encode(self.render(messages, answer=answer), special_tokens=False)

    @cached_property
    def _template(self) -> jinja2.Template:
        if not self.chat_template:
            raise InputError(
                "This model has no chat template.",
                "Give one with model.prompt_template or --prompt_template, or set golden.chat_template=false.",
            )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = TEMPLATE_DATE.strftime
        # transformers always defines these, and some templates ask whether they are none.
        sandbox.globals |= {"tools": None, "documents": None}
        # `generation` blocks only mark spans for training.
        source = re.sub(
            r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if 1"), self.chat_template
        )
        return sandbox.from_string(source)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
