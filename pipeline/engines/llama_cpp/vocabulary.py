"""The tokenizer as GGUF metadata, and a check that llama.cpp then splits text as the original does.

Enginesmith's runner takes ids from `tokenizer.json`. This vocabulary is for other programs that open the file.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import gguf
from gguf import TokenType

from pipeline.console import log
from pipeline.engines.llama_cpp.engine import MODEL_FILE
from pipeline.engines.llama_cpp.library import Model
from pipeline.errors import InputError
from pipeline.text.embedded import SAMPLES
from pipeline.text.tokenizer import Tokenizer

Json = dict[str, Any]

_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (  # takes what may follow a word, and a number
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+%(ending)s|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*%(ending)s"
    r"|%(number)s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MARKED_WORDS = (_WORDS % r"\p{N}").replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_DEEPSEEK_RULES = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
# llama.cpp has its splitting rules built in, and a file can only name one. By (rules, BPE's ignore_merges):
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS % r"\p{N}",), False): "qwen2",
    ((_WORDS % r"\p{N}{1,3}",), True): "llama-bpe",
    ((_WORDS % r"\p{N}{1,3}",), False): "dbrx",
    ((_CASED_WORDS % {"ending": "", "number": r"\p{N}"},), True): "tekken",
    ((_CASED_WORDS % {"ending": "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "number": r"\p{N}{1,3}"},), True): "gpt-4o",
    ((_MARKED_WORDS,), False): "qwen35",
    (_DEEPSEEK_RULES, False): "deepseek-v3",
}
# llama.cpp stops at each of these. The padding token of infill has no other effect.
END_KEYS = ("eos", "eot", "eom", "fim_pad")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._end_ids = end_ids
        spec = json.loads(tokenizer.backend.to_str())
        self._model = spec["model"]
        self._added = {token["id"]: token for token in spec["added_tokens"]}
        splitters = _steps(spec["pre_tokenizer"])
        self.kind = "none"
        self.pre = None
        if self._model["type"] == "BPE" and any(step["type"] == "ByteLevel" for step in splitters):
            rules = tuple(filter(None, map(_rule, splitters)))
            self.kind = "gpt2"
            self.pre = _PRE_TOKENIZERS.get((rules, self._model["ignore_merges"]))
        elif self._model["type"] == "BPE" and self._model["vocab"].keys() >= _BYTES:
            # llama.cpp's SentencePiece aborts at a character that has neither a piece nor byte tokens.
            self.kind = "llama"
            self.pre = "default"

    def model_name(self, name: str) -> str:
        """llama.cpp drops white space after special tokens if, and only if, `general.name` mentions Phi-3."""
        name = re.sub("(?i)(phi)-?3", r"\1 3", name)
        expected = {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {token["content"] for token in self._added.values()}
        return f"{name} (phi3)" if expected and any(token["rstrip"] for token in self._added.values()) else name

    def write(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        writer.add_tokenizer_model(self.kind)
        if self.kind == "none":
            return
        known = [tokenizer.backend.id_to_token(index) for index in range(self._size)]
        tokens = [f"[PAD{index}]" if token is None else token for index, token in enumerate(known)]
        writer.add_tokenizer_pre(self.pre or "gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_types([self._token_type(index, token) for index, token in enumerate(known)])
        if self.kind == "gpt2":
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
            writer.add_bool("tokenizer.ggml.clean_spaces", False)
        else:
            # SentencePiece makes the merge whose result scores best, so a piece scores by its earliest merge.
            merges = self._model["merges"]
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.backend.encode("a", add_special_tokens=False).tokens[0][0] == "▁")
        self._write_special(writer)
        if tokenizer.templates:
            writer.add_chat_template(tokenizer.templates)

    def check(self, model: Model) -> Json:
        """Warn of each way in which llama.cpp will not treat text as the original does, and return the findings."""
        if self.kind == "none":
            differences = ["all text: the file has no vocabulary, as this is not BPE over bytes or with byte fallback"]
        else:
            differences = []
            if self.pre is None:
                differences.append("text in general: it lacks this tokenizer's splitting rules")
            differences += [
                name
                for name, text in self._samples().items()
                if model.tokenize(text, special_tokens=False) != self._tokenizer.encode(text, special_tokens=False)
            ]
            if model.tokenize("") != self._tokenizer.encode(""):
                differences.append("the special tokens put around a plain prompt")
            differences += [f"the end token {token}" for token in self._end_ids if not model.ends_answers(token)]
        if differences:
            log.warning(
                "llama.cpp's own tokenizer will differ from the original on: %s. This affects other programs that "
                "open %s; Enginesmith uses the original.",
                "; ".join(differences),
                MODEL_FILE,
            )
        return {"model": self.kind, "pre": self.pre, "differs_on": differences}

    def _samples(self) -> dict[str, str]:
        if not self._tokenizer.chat_template:
            return SAMPLES
        try:
            return SAMPLES | {"a chat prompt": self._tokenizer.render([{"role": "user", "content": "Why north?"}])}
        except InputError:  # a template may insist on a system message
            return SAMPLES

    def _token_type(self, index: int, token: str | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if self.kind == "llama" and token in _BYTES:
            return TokenType.BYTE
        if index not in self._added:
            return TokenType.NORMAL
        if token == self._model["unk_token"]:
            return TokenType.UNKNOWN
        return TokenType.CONTROL if self._added[index]["special"] else TokenType.USER_DEFINED

    def _write_special(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        # The tokenizer's own end token comes first, because llama.cpp gives `eos` to the template as `eos_token`.
        ends = sorted(self._end_ids, key=lambda token: token != tokenizer.special_id("eos_token"))
        starts = len(tokenizer.prefix) == 1
        first = tokenizer.prefix[0] if starts else tokenizer.special_id("bos_token")
        ids = dict(zip(END_KEYS, ends, strict=False)) | {
            "bos": ends[0] if first is None else first,  # left out, it would be an arbitrary ordinary token
            "unknown": tokenizer.special_id("unk_token"),
            "padding": tokenizer.special_id("pad_token"),
        }
        for key, token in ids.items():
            if token is not None and token < self._size:
                writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
        writer.add_add_bos_token(starts)
        writer.add_add_eos_token(tokenizer.encode("")[len(tokenizer.prefix) :] == ends[:1])


def _steps(part: Json | None) -> list[Json]:
    """The pre-tokenizer of `tokenizer.json`, with its sequences flattened."""
    if part is None:
        return []
    return [step for inner in part["pretokenizers"] for step in _steps(inner)] if part["type"] == "Sequence" else [part]


def _rule(step: Json) -> str | None:
    """A pre-tokenizer's step in the terms of `_PRE_TOKENIZERS`; None if it splits nothing."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "gpt-2" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", "unknown")
    return "unknown"
