"""A tokenizer that is not ours."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class EmbeddedText:
    """The tokenizer inside an engine's own file, which other programs use in place of ours."""

    encode: Callable[[str], list[int]] | None  # without special tokens; None where it is known to differ
    empty_prompt: list[int]  # the special tokens that it puts around a plain prompt
    chat_template: str | None
    ends_answers: Callable[[int], bool]
    most_end_ids: int  # that the file has room for
