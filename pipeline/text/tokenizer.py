"""Text to ids and back, from the files that an engine folder carries. Needs neither torch nor transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import tokenizers

from pipeline.errors import InputError
from pipeline.files import read_json, write_json, write_text
from pipeline.text.chats import Message
from pipeline.text.reading import check_unicode
from pipeline.text.rendering import render_chat
from pipeline.text.templates import prompt_template, with_variables

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
TEMPLATE_DATE = datetime(
    2026, 1, 1
)  # what a chat template takes for today, which would change cached outputs every night
_PLAIN_TEMPLATE = "USER: {input_text}\n\nASSISTANT:"


class Encoder(Protocol):
    """What our `Tokenizer` has in common with the source's own."""

    chat_template: str | None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]: ...
    def encode_chat(self, messages: Sequence[Message], *, answer: bool = True, **context: Any) -> list[int]: ...
    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str: ...
    def vocabulary(self) -> dict[str, int]: ...


@dataclass(eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    special: dict[str, str]  # the text of `bos_token`, `eos_token` and their kind
    chat_template: str | None
    named_templates: dict[str, str] = field(default_factory=dict)  # the others, such as `tool_use`
    today: datetime | None = TEMPLATE_DATE  # None: the real date

    def __post_init__(self) -> None:
        self.backend.no_padding()
        self.backend.no_truncation()

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read what `write` wrote. For a model as its makers ship it, use `tokenizer_import.import_tokenizer`."""
        config = read_json(folder / "tokenizer_config.json")
        special = {key: value for key, value in config.items() if key.endswith("_token")}
        return cls(
            tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
            special,
            *split_templates(config.get("chat_template")),
        )

    def write(self, folder: Path) -> None:
        """In a form that transformers 4 and 5 both load."""
        write_text(folder / "tokenizer.json", self.backend.to_str())
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **self.special}
        write_json(
            folder / "tokenizer_config.json", config | ({"chat_template": self.templates} if self.templates else {})
        )

    @property
    def templates(self) -> str | list[dict[str, str]] | None:
        """As tokenizer_config.json and GGUF files hold them."""
        if not self.named_templates:
            return self.chat_template
        named = {"default": self.chat_template} | self.named_templates
        return [{"name": name, "template": template} for name, template in named.items() if template]

    def with_template(self, given: str | None) -> "Tokenizer":
        """With one of its named templates or a `templates.prompt_template` in place of its own, if one is given."""
        if not given:
            return self
        if given in self.named_templates:
            return replace(self, chat_template=self.named_templates[given])
        prefix = "".join(self.backend.id_to_token(token) or "" for token in self.prefix)
        # SentencePiece puts a blank before a text, but some of its ports do not when a special token comes first.
        joined = self.encode(f"{prefix}A", special_tokens=False)
        spaced = self.encode(f"{prefix} A", special_tokens=False)
        if prefix and joined != spaced and spaced == self.encode("A"):
            prefix += " "
        return replace(self, chat_template=prompt_template(given, prefix), named_templates={})

    def with_variables(self, variables: Mapping[str, Any] | None) -> "Tokenizer":
        named = {name: with_variables(template, variables) for name, template in self.named_templates.items()}
        return replace(
            self,
            chat_template=self.chat_template and with_variables(self.chat_template, variables),
            named_templates=named,
        )

    def for_chat(self) -> "Tokenizer":
        """With a plain template, if the model has none."""
        return self if self.chat_template else self.with_template(_PLAIN_TEMPLATE)

    def special_id(self, kind: str) -> int | None:
        return self.backend.token_to_id(self.special[kind]) if kind in self.special else None

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        check_unicode(text, "The text")
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token covers, with no special tokens added."""
        return self.backend.encode(text, add_special_tokens=False).offsets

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

    def render(
        self, messages: Sequence[Message], *, answer: bool = True, tools: Any = None, documents: Any = None
    ) -> str:
        """The conversation in the model's format; with `answer`, up to where the assistant speaks."""
        template = self.named_templates.get("tool_use", self.chat_template) if tools else self.chat_template
        if not template:
            raise InputError(
                "This model has no chat template.",
                "Give one with model.prompt_template or --prompt_template, or set golden.chat_template=false.",
            )
        variables = {"tools": tools, "documents": documents, **self.special}
        return render_chat(template, self.today or datetime.now(), messages, add_generation_prompt=answer, **variables)

    def encode_chat(self, messages: Sequence[Message], *, answer: bool = True, **context: Any) -> list[int]:
        """`context` is `tools` and `documents`. The template writes its own special tokens, so none are added."""
        return self.encode(self.render(messages, answer=answer, **context), special_tokens=False)


def split_templates(given: Any) -> tuple[str | None, dict[str, str]]:
    """The default and the others, of `chat_template` as tokenizer_config.json or transformers has it."""
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    named = dict(given) if isinstance(given, dict) else {"default": given}
    return named.pop("default", None), named
