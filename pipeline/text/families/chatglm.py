"""ChatGLM's tokenizers, whose own code no longer runs under transformers."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders, normalizers, processors

from pipeline.errors import UnsupportedError
from pipeline.text.sentencepiece_import import read_sentencepiece, start_with
from pipeline.text.templates import TEMPLATES
from pipeline.text.tokenizer import Tokenizer

# The makers call two of these `sop` and `eop`. Without the brackets they would be cut out of "philosophy".
_CHATGLM_SPECIAL = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_CHATGLM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]


def read_tokenizer(folder: Path, settings: dict[str, Any], vocab_file: Path | None) -> Tokenizer:
    if (folder / "ice_text.model").exists():
        return _chatglm1(folder, settings)
    backend, special = read_sentencepiece(vocab_file or folder / "tokenizer.model")
    # Versions 2 and 3 share their config. Only 3 knows roles, in its template or in the text of its tokenizer code.
    code = folder / "tokenization_chatglm.py"
    roles = "<|user|>" in str(settings) + (code.read_text("utf-8") if code.exists() else "")
    added = _CHATGLM_SPECIAL + (_CHATGLM_ROLES if roles else [])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in added])
    start_with(backend, ["[gMASK]", "<sop>"])
    special = {"eos_token": special["eos_token"], "unk_token": special["unk_token"]}
    return Tokenizer(backend, special, TEMPLATES["chatglm3" if roles else "chatglm2"])


def _chatglm1(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    """Line ends, tabs and runs of blanks are tokens of their own, and a prompt ends in `[gMASK]<sop>`."""
    if settings.get("num_image_tokens"):
        raise UnsupportedError("This ChatGLM-6B still has image tokens.", "Set model.revision=v1.1.0.")
    backend, special = read_sentencepiece(folder / "ice_text.model")
    marks = {"\n": "<n>", "\t": "<|tab|>"} | {" " * count: f"<|blank_{count}|>" for count in range(80, 1, -1)}
    marks = {text: mark for text, mark in marks.items() if backend.token_to_id(mark) is not None}
    lower = [normalizers.Lowercase()] if settings.get("do_lower_case") else []
    backend.normalizer = normalizers.Sequence(
        [*lower, *(normalizers.Replace(text, mark) for text, mark in marks.items()), backend.normalizer]
    )
    backend.decoder = decoders.Sequence(
        [*(decoders.Replace(mark, text) for text, mark in marks.items()), backend.decoder]
    )
    tail = ["[gMASK]", "<sop>"]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in (*tail, "<eop>")])
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", *tail], special_tokens=[(token, backend.token_to_id(token)) for token in tail]
    )
    return Tokenizer(backend, {"eos_token": "<eop>", "unk_token": special["unk_token"]}, None)
