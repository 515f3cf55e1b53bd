"""Turns a tokenizer, as its makers ship it, into our self-contained `Tokenizer`."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from pipeline.errors import InputError, UnsupportedError
from pipeline.files import read_json
from pipeline.specs import TokenizerSettings
from pipeline.text.templates import TEMPLATES
from pipeline.text.tokenizer import Tokenizer

# The makers call two of these `sop` and `eop`. Without the brackets they would be cut out of "philosophy".
_CHATGLM_SPECIAL = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_CHATGLM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]


def import_tokenizer(folder: Path, *, trust_remote_code: bool = False, vocab_file: Path | None = None) -> Tokenizer:
    """`vocab_file` is a SentencePiece model to use in place of the folder's own vocabulary."""
    if not folder.is_dir():
        raise InputError(f"The tokenizer folder {folder} does not exist.", "Check the path.")
    settings = _optional_json(folder / "tokenizer_config.json")
    if is_chatglm(folder):
        return _chatglm(folder, settings, vocab_file)
    if vocab_file:
        backend, special = _sentencepiece(vocab_file)
        _start_with(backend, [special["bos_token"]] if "bos_token" in special else [])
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


def is_chatglm(folder: Path) -> bool:
    return _optional_json(folder / "tokenizer_config.json").get("tokenizer_class") == "ChatGLMTokenizer"


def configured_tokenizer(folder: Path, settings: TokenizerSettings) -> Tokenizer:
    tokenizer = import_tokenizer(folder, trust_remote_code=settings.trust_remote_code)
    return tokenizer.with_template(settings.prompt_template)


def end_ids(folder: Path, tokenizer: Tokenizer, extra: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Every token that ends an answer, from the model's files and `extra`. The model's main one comes first."""
    found: list[int] = []
    for name in ("generation_config.json", "config.json"):
        given = _optional_json(folder / name).get("eos_token_id")
        found += given if isinstance(given, list) else [] if given is None else [given]
    own = [tokenizer.special_id("eos_token")]
    if tokenizer.chat_template == TEMPLATES["chatglm3"]:
        own += [tokenizer.backend.token_to_id(role) for role in ("<|user|>", "<|observation|>")]
    if not (ids := tuple(dict.fromkeys([*found, *(token for token in own if token is not None), *extra]))):
        raise InputError(f"{folder} names no end token.", "Set model.end_tokens=[<id>].")
    return ids


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _chatglm(folder: Path, settings: dict[str, Any], vocab_file: Path | None) -> Tokenizer:
    if (folder / "ice_text.model").exists():
        return _chatglm1(folder, settings)
    backend, special = _sentencepiece(vocab_file or folder / "tokenizer.model")
    # Versions 2 and 3 share their config. Only 3 knows roles, in its template or in the text of its tokenizer code.
    code = folder / "tokenization_chatglm.py"
    roles = "<|user|>" in str(settings) + (code.read_text("utf-8") if code.exists() else "")
    added = _CHATGLM_SPECIAL + (_CHATGLM_ROLES if roles else [])
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in added])
    _start_with(backend, ["[gMASK]", "<sop>"])
    special = {"eos_token": special["eos_token"], "unk_token": special["unk_token"]}
    return Tokenizer(backend, special, TEMPLATES["chatglm3" if roles else "chatglm2"])


def _chatglm1(folder: Path, settings: dict[str, Any]) -> Tokenizer:
    """Line ends, tabs and runs of blanks are tokens of their own, and a prompt ends in `[gMASK]<sop>`."""
    if settings.get("num_image_tokens"):
        raise UnsupportedError("This ChatGLM-6B still has image tokens.", "Set model.revision=v1.1.0.")
    backend, special = _sentencepiece(folder / "ice_text.model")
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


def _start_with(backend: tokenizers.Tokenizer, tokens: list[str]) -> None:
    backend.post_processor = processors.TemplateProcessing(
        single=[*tokens, "$A"], special_tokens=[(token, backend.token_to_id(token)) for token in tokens]
    )


def _sentencepiece(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """A BPE or unigram SentencePiece model as a `tokenizers` pipeline, and its special tokens."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise InputError(f"{path} is not a SentencePiece model: {error}", "Check the path and the file.") from error
    pieces, trainer, kinds = proto.pieces, proto.trainer_spec, schema.ModelProto.SentencePiece
    if trainer.model_type == schema.TrainerSpec.BPE:
        vocab = {piece.piece: index for index, piece in enumerate(pieces)}
        # SentencePiece always makes the merge whose result scores best; any split into two known pieces is one.
        ranked = sorted((piece for piece in pieces if piece.type == kinds.NORMAL), key=lambda piece: -piece.score)
        splits = ((piece.piece[:cut], piece.piece[cut:]) for piece in ranked for cut in range(1, len(piece.piece)))
        merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
        unknown = pieces[trainer.unk_id].piece
        model: Any = models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    else:
        model = models.Unigram([(piece.piece, piece.score) for piece in pieces], trainer.unk_id, trainer.byte_fallback)
    backend, spec = tokenizers.Tokenizer(model), proto.normalizer_spec
    whole = sorted((piece.piece for piece in pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    if whole and trainer.model_type == schema.TrainerSpec.BPE:
        # These are never merged, nor made by merges. As added tokens they would each start a text, with its blank.
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("|".join(map(re.escape, whole))), "isolated")
        backend.model.ignore_merges = True
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex("^ +| +$|(?<= ) +"), "")]
    steps += [normalizers.Prepend("▁")] * spec.add_dummy_prefix + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    strip = [decoders.Strip(" ", 1, 0)] * spec.add_dummy_prefix
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    control = [piece.piece for piece in pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in control])
    ids = {"unk_token": trainer.unk_id, "bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    return backend, {kind: pieces[index].piece for kind, index in ids.items() if index >= 0}
