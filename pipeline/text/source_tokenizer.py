"""The source's tokenizer and chat template as transformers runs them, to hold the engine's own against."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from pipeline.files import read_json
from pipeline.specs import TokenizerSettings
from pipeline.text.templates import TEMPLATES, prompt_template
from pipeline.text.tokenizer import TEMPLATE_DATE, Encoder, Message
from pipeline.text.tokenizer_import import configured_tokenizer, end_ids, own_reader


class SourceTokenizer:
    def __init__(self, folder: Path, settings: TokenizerSettings) -> None:
        from transformers import AutoTokenizer

        self.loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        if settings.prompt_template:
            self.loaded.chat_template = prompt_template(settings.prompt_template, self._prefix())
        template = self.loaded.chat_template
        self.chat_template: str | None = template.get("default") if isinstance(template, dict) else template

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        return self.loaded(text, add_special_tokens=special_tokens)["input_ids"]

    def encode_chat(self, messages: Sequence[Message], *, answer: bool = True) -> list[int]:
        # transformers turns a function among the template's variables into text, so its clock is set instead.
        with patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TEMPLATE_DATE)):
            return self.loaded.apply_chat_template(list(messages), add_generation_prompt=answer, return_dict=False)

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self.loaded.decode(list(ids), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)

    def vocabulary(self) -> dict[str, int]:
        return self.loaded.get_vocab()

    def _prefix(self) -> str:
        """The text that gives the special tokens with which any input starts."""
        whole = self.encode("A")
        start = whole[: whole.index(self.encode("A", special_tokens=False)[0])]
        text = "".join(self.loaded.convert_ids_to_tokens(start))
        return next((one for one in (text, f"{text} ") if self.encode(f"{one}A", special_tokens=False) == whole), text)


def source_tokenizer(folder: Path, settings: TokenizerSettings) -> Encoder:
    """Where transformers cannot load the tokenizer, our own reading of the source has to serve."""
    return configured_tokenizer(folder, settings) if own_reader(folder) else SourceTokenizer(folder, settings)


def source_end_ids(folder: Path, tokenizer: Encoder, extra: Sequence[int]) -> set[int]:
    """What the model's files say ends an answer. Found apart from `end_ids`, which it is there to check."""
    if not isinstance(tokenizer, SourceTokenizer):
        return set(end_ids(folder, tokenizer, tuple(extra)))  # type: ignore[arg-type]
    found = {tokenizer.loaded.eos_token_id, *extra}
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = read_json(path) if path.exists() else {}
        named = settings.get("eos_token_id")
        if named is None:
            named = (settings.get("text_config") or {}).get("eos_token_id")
        found.update(named if isinstance(named, list) else [named])
    if tokenizer.chat_template == TEMPLATES["chatglm3"]:
        found.update(map(tokenizer.vocabulary().get, ("<|user|>", "<|observation|>")))
    return found - {None}
