"""The tokenizer and the end tokens with which the workspace's original model answers prompts."""

from pipeline.specs import TokenizerSettings
from pipeline.text.tokenizer import Tokenizer
from pipeline.text.tokenizer_import import configured_end_ids, configured_tokenizer
from pipeline.workspace import MODEL, Workspace


def original_tokenizer(
    workspace: Workspace, settings: TokenizerSettings, *, of_adapter: bool
) -> tuple[Tokenizer, tuple[int, ...]]:
    tokenizer = configured_tokenizer(workspace.path(MODEL), settings)
    ends = configured_end_ids(workspace.path(MODEL), tokenizer, settings)
    if of_adapter:
        tokenizer = configured_tokenizer(workspace.first_adapter(), settings)
        ends = tuple(dict.fromkeys(ends + configured_end_ids(workspace.first_adapter(), tokenizer, settings)))
    return tokenizer, ends
