"""Reads a SentencePiece model into the `tokenizers` library."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from pipeline.errors import InputError


def start_with(backend: tokenizers.Tokenizer, tokens: list[str]) -> None:
    backend.post_processor = processors.TemplateProcessing(
        single=[*tokens, "$A"], special_tokens=[(token, backend.token_to_id(token)) for token in tokens]
    )


def is_sentencepiece(path: Path) -> bool:
    """tiktoken's files have the same name, and are lines of base64."""
    with path.open("rb") as file:
        return file.read(1) == b"\n"  # protobuf's tag for the first piece


def read_sentencepiece(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """A BPE or unigram SentencePiece model as a `tokenizers` pipeline, and its special tokens."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise InputError(f"{path} is not a SentencePiece model: {error}", "Check the path and the file.") from error
    pieces = proto.pieces
    trainer = proto.trainer_spec
    kinds = schema.ModelProto.SentencePiece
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
    backend = tokenizers.Tokenizer(model)
    spec = proto.normalizer_spec
    whole = sorted((piece.piece for piece in pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    if whole and trainer.model_type == schema.TrainerSpec.BPE:
        # These are never merged, nor made by merges. As added tokens they would each start a text, with its blank.
        backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex("|".join(map(re.escape, whole))), "isolated")
        backend.model.ignore_merges = True
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex("^ +| +$|(?<= ) +"), "")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(decoding)
    control = [piece.piece for piece in pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in control])
    ids = {"unk_token": trainer.unk_id, "bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    return backend, {kind: pieces[index].piece for kind, index in ids.items() if index >= 0}
