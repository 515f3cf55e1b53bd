"""Turns a tokenizer, as its makers ship it, into our self-contained `Tokenizer`."""

import importlib
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import tokenizers

from pipeline.errors import InputError, UnsupportedError
from pipeline.files import read_object
from pipeline.sources.configs import local_config
from pipeline.sources.repository import VOCABULARY_FILES
from pipeline.specs import TokenizerSettings
from pipeline.text.sentencepiece_import import is_sentencepiece, read_sentencepiece, start_with
from pipeline.text.templates import TEMPLATES
from pipeline.text.tokenizer import Encoder, Tokenizer, split_templates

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
        return Tokenizer(backend, special, *split_templates(settings.get("chat_template")))
    loaded = load_with_transformers(folder, trust_remote_code)
    special = special_tokens(loaded)
    backend = _makers_backend(folder, loaded)
    # Training tools record the tokens that they add in tokenizer_config.json, and often nowhere else.
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens(
        [token for _, token in sorted(loaded.added_tokens_decoder.items()) if token.content not in known]
    )
    if settings.get("add_bos_token") and "bos_token" in special and not backend.encode("").ids:
        start_with(backend, [special["bos_token"]])
    return Tokenizer(backend, special, *split_templates(loaded.chat_template or processors_template(folder)))


def load_with_transformers(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        raise InputError(f"{folder} has no tokenizer.", "Save the model's tokenizer there with `save_pretrained`.")
    try:
        loaded = AutoTokenizer.from_pretrained(folder, config=_bare_config(folder), trust_remote_code=trust_remote_code)
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {error}", "Save or fetch it again.") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise UnsupportedError(
            f"{type(loaded).__name__} has no `tokenizers` form.", "Add the model's tokenizer.json to its folder."
        )
    return loaded


def special_tokens(loaded: Any) -> dict[str, str]:
    return {key: str(value) for key, value in loaded.special_tokens_map.items() if key.endswith("_token")}


def sentencepiece_file(folder: Path) -> Path | None:
    """If that is the makers' tokenizer. With `legacy: false` they ask for transformers' own reading of it."""
    path = folder / "tokenizer.model"
    if (folder / "tokenizer.json").exists() or not path.exists() or not is_sentencepiece(path):
        return None
    return None if _optional_json(folder / "tokenizer_config.json").get("legacy") is False else path


def _makers_backend(folder: Path, loaded: Any) -> tokenizers.Tokenizer:
    """A named class of transformers takes only the vocabulary from these files, and splits text by its own rules."""
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if path := sentencepiece_file(folder):
        backend = read_sentencepiece(path)[0]
        backend.post_processor = loaded.backend_tokenizer.post_processor
        return backend
    return tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())


def _bare_config(folder: Path) -> Any:
    """Its family alone. A stale field of config.json does not concern the tokenizer, but would stop it loading."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    family = _optional_json(folder / "config.json").get("model_type")
    return CONFIG_MAPPING[family]() if family in CONFIG_MAPPING else PreTrainedConfig()


def processors_template(folder: Path) -> str | None:
    """Some repositories with several towers have it only there."""
    return _optional_json(folder / "chat_template.json").get("chat_template")


def own_reader(folder: Path) -> str | None:
    """The module of ours that reads this tokenizer, if transformers cannot."""
    family = _FAMILY_OF_CLASS.get(_optional_json(folder / "tokenizer_config.json").get("tokenizer_class", ""))
    return f"{FAMILIES}.{family}" if family else None


def configured_tokenizer(folder: Path, settings: TokenizerSettings) -> Tokenizer:
    tokenizer = import_tokenizer(folder, trust_remote_code=settings.trust_remote_code)
    return tokenizer.with_template(settings.prompt_template).with_variables(settings.template_vars)


def end_ids(folder: Path, tokenizer: Tokenizer, extra: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Every token that ends an answer, from the folder's files and `extra`. The model's main one comes first."""
    found: list[Any] = []
    config = local_config(folder) if (folder / "config.json").exists() else {}
    for settings in (_optional_json(folder / "generation_config.json"), config):
        given = settings.get("eos_token_id")
        found += given if isinstance(given, list) else [given]
    found.append(tokenizer.special_id("eos_token"))
    if tokenizer.chat_template == TEMPLATES["chatglm3"]:
        found += [tokenizer.backend.token_to_id(role) for role in ("<|user|>", "<|observation|>")]
    if wrong := [token for token in found if token is not None and type(token) is not int]:
        raise InputError(f"{folder}: eos_token_id has {wrong[0]!r}, which is no token id.", "Write a whole number.")
    if not (ids := tuple(dict.fromkeys(token for token in (*found, *extra) if token is not None and token >= 0))):
        raise InputError(f"{folder} names no end token.", "Set model.end_tokens=[<id>].")
    return ids


def configured_end_ids(folder: Path, tokenizer: Tokenizer, settings: TokenizerSettings) -> tuple[int, ...]:
    """The model's files know nothing of a template that the user chose, so its way to close an answer counts too."""
    closing = closing_token(tokenizer) if settings.prompt_template else ()
    return end_ids(folder, tokenizer, (*settings.end_tokens, *closing))


def closing_token(tokenizer: Encoder) -> tuple[int, ...]:
    """The special token that the chat template puts right after an answer, if it puts one."""
    talk = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "7"}]
    ids = tokenizer.encode_chat(talk, answer=False)
    after = reversed(list(takewhile(lambda token: "7" not in tokenizer.decode([token]), reversed(ids))))
    return tuple(token for token in islice(after, 1) if not tokenizer.decode([token]))


def _optional_json(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}
