"""Release 0.1 offered `Tokenizer` under this name, so it stays."""

from pipeline.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
