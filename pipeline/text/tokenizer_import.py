"""Turns a tokenizer, as its makers ship it, into our self-contained `Tokenizer`."""

import importlib
from pathlib import Path
from typing import Any

import tokenizers

from pipeline.errors import InputError, UnsupportedError
from pipeline.files import read_json
from pipeline.sources.configs import local_config
from pipeline.specs import TokenizerSettings
from pipeline.text.sentencepiece_import import read_sentencepiece, start_with
from pipeline.text.templates import TEMPLATES
from pipeline.text.tokenizer import Tokenizer

FAMILIES = "pipeline.text.families"
_FAMILY_OF_CLASS = {"ChatGLMTokenizer": "chatglm"}


def import_tokenizer(folder: Path, *, trust_remote_code: bool = False, vocab_file: Path | None = None) -> Tokenizer:
    """`vocab_file` is a SentencePiece model to use in place of the folder's own vocabulary."""
    if not folder.is_dir():
        raise InputError(f"The tokenizer folder {folder} does not exist.", "Check the path.")
    settings = _optional_json(folder / "tokenizer_config.json")
    if reader := own_reader(folder):
        return importlib.import_module(reader).read_tokenizer(folder, settings, vocab_file)
    if vocab_file:
        backend, special = read_sentencepiece(vocab_file)
        start_with(backend, [special["bos_token"]] if "bos_token" in special else [])
        return Tokenizer(backend, special, settings.get("chat_template"))
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{folder} has no tokenizer.", "Save the model's tokenizer there with `save_pretrained`.")
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {error}", "Save or fetch it again.") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise UnsupportedError(
            f"{type(loaded).__name__} has no `tokenizers` form.", "Add the model's tokenizer.json to its folder."
        )
    special = {key: str(value) for key, value in loaded.special_tokens_map.items() if key.endswith("_token")}
    template = loaded.chat_template
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    return Tokenizer(backend, special, template.get("default") if isinstance(template, dict) else template)


def own_reader(folder: Path) -> str | None:
    """The module of ours that reads this tokenizer, if transformers cannot."""
    family = _FAMILY_OF_CLASS.get(_optional_json(folder / "tokenizer_config.json").get("tokenizer_class", ""))
    return f"{FAMILIES}.{family}" if family else None


def configured_tokenizer(folder: Path, settings: TokenizerSettings) -> Tokenizer:
    tokenizer = import_tokenizer(folder, trust_remote_code=settings.trust_remote_code)
    return tokenizer.with_template(settings.prompt_template)


def end_ids(folder: Path, tokenizer: Tokenizer, extra: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Every token that ends an answer, from the model's files and `extra`. The model's main one comes first."""
    found: list[int] = []
    config = local_config(folder) if (folder / "config.json").exists() else {}
    for settings in (_optional_json(folder / "generation_config.json"), config):
        given = settings.get("eos_token_id")
        found += given if isinstance(given, list) else [] if given is None else [given]
    own = [tokenizer.special_id("eos_token")]
    if tokenizer.chat_template == TEMPLATES["chatglm3"]:
        own += [tokenizer.backend.token_to_id(role) for role in ("<|user|>", "<|observation|>")]
    if not (ids := tuple(dict.fromkeys([*found, *(token for token in own if token is not None), *extra]))):
        raise InputError(f"{folder} names no end token.", "Set model.end_tokens=[<id>].")
    return ids


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
