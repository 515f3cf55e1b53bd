"""The tokenizer and the end tokens with which the workspace's original model answers prompts."""

from pipeline.specs import TokenizerSettings
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tokenizer_import import configured_tokenizer, end_ids
from pipeline.workspace import MODEL, first_adapter


def original_tokenizer(settings: TokenizerSettings, *, of_adapter: bool) -> tuple[Tokenizer, tuple[int, ...]]:
    tokenizer = configured_tokenizer(MODEL, settings)
    ends = end_ids(MODEL, tokenizer, settings.end_tokens)
    return configured_tokenizer(first_adapter(), settings) if of_adapter else tokenizer, ends
