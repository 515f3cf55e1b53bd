"""The source's tokenizer and chat template as transformers runs them, to hold the engine's own against."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from pipeline.files import read_json
from pipeline.specs import TokenizerSettings
from pipeline.text.chats import Message
from pipeline.text.rendering import render_fitted
from pipeline.text.templates import TEMPLATES, prompt_template, with_variables
from pipeline.text.tokenizer import TEMPLATE_DATE, Encoder, split_templates
from pipeline.text.tokenizer_import import (
    closing_token,
    configured_tokenizer,
    end_ids,
    import_tokenizer,
    load_with_transformers,
    own_reader,
    processors_template,
    sentencepiece_file,
    special_tokens,
)


class SourceTokenizer:
    """Text is split by the makers' own file: by `tokenizer.json` under the class that keeps it, or by SentencePiece."""

    def __init__(self, folder: Path, settings: TokenizerSettings) -> None:
        from sentencepiece import SentencePieceProcessor
        from transformers import PreTrainedTokenizerFast

        self.loaded = named = load_with_transformers(folder, settings.trust_remote_code)
        self._pieces = None
        if (folder / "tokenizer.json").exists():
            self.loaded = PreTrainedTokenizerFast.from_pretrained(folder, **special_tokens(named))
        elif path := sentencepiece_file(folder):
            self._pieces = SentencePieceProcessor(model_file=str(path))
            backend = import_tokenizer(folder).backend  # for texts with special tokens, which SentencePiece lacks
            self.loaded = PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens(named))
        flags = read_json(path) if (path := folder / "tokenizer_config.json").exists() else {}
        if flags.get("add_bos_token") and not self.loaded("")["input_ids"]:
            self.loaded.add_bos_token = True
        default, self._named = split_templates(named.chat_template or processors_template(folder))
        if settings.prompt_template in self._named:
            default = self._named[settings.prompt_template]
        elif settings.prompt_template:
            default, self._named = prompt_template(settings.prompt_template, self._prefix()), {}
        self._default = default
        self._variables = settings.template_vars or {}
        self.chat_template = default and with_variables(default, self._variables)

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        ids = self.loaded(text, add_special_tokens=special_tokens)["input_ids"]
        if self._pieces is None or any(token in text for token in self.loaded.get_added_vocab()):
            return ids
        around = self.loaded("", add_special_tokens=special_tokens)["input_ids"]
        start = [token for token in around[:1] if token == self.loaded.bos_token_id]
        return [*start, *self._pieces.encode(text), *around[len(start) :]]

    def encode_chat(self, messages: Sequence[Message], *, answer: bool = True, **context: Any) -> list[int]:
        template = (self._named.get("tool_use", self._default) if context.get("tools") else self._default) or ""
        options = self._variables | context | {"chat_template": template, "add_generation_prompt": answer}
        # transformers turns a function among the template's variables into text, so its clock is set instead.
        with patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TEMPLATE_DATE)):
            return render_fitted(
                partial(self.loaded.apply_chat_template, return_dict=False, **options), messages, template
            )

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


def source_end_ids(folder: Path, tokenizer: Encoder, chosen: TokenizerSettings) -> set[int]:
    """What the folder's files say ends an answer. Found apart from `end_ids`, which it is there to check."""
    extra = (*chosen.end_tokens, *(closing_token(tokenizer) if chosen.prompt_template else ()))
    if not isinstance(tokenizer, SourceTokenizer):
        return set(end_ids(folder, tokenizer, extra))  # type: ignore[arg-type]
    found = {tokenizer.loaded.eos_token_id, *extra}
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = read_json(path) if path.exists() else {}
        named = settings.get("eos_token_id")
        if named is None:
            named = (settings.get("text_config") or {}).get("eos_token_id")
        found.update(named if isinstance(named, list) else [named])
    if tokenizer.chat_template == TEMPLATES["chatglm3"]:
        found.update(map(tokenizer.vocabulary().get, ("<|user|>", "<|observation|>")))
    return {token for token in found if token is not None and token >= 0}
