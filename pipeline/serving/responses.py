"""Answers in the shapes of the OpenAI API, whole or as a stream of chunks."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from pipeline.serving.answering import Job, Piece, ScoredToken

Json = dict[str, Any]


class Responder:
    def __init__(self, model: str, jobs: Sequence[Job], *, chat: bool, prompt_tokens: int) -> None:
        self._chat = chat
        self._jobs = jobs
        self._prompt_tokens = prompt_tokens
        self._pieces: list[list[Piece]] = [[] for _ in jobs]
        self._offsets = [0] * len(jobs)
        identity = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": identity, "created": int(time.time()), "model": model}

    def add(self, index: int, piece: Piece) -> None:
        self._pieces[index].append(piece)

    def chunk(self, index: int, piece: Piece) -> Json:
        """For the piece that was added last."""
        delta = {"content": piece.text} | ({"role": "assistant"} if len(self._pieces[index]) == 1 else {})
        return self._streamed([self._choice(index, piece, {"delta": delta})])

    def usage_chunk(self) -> Json:
        return self._streamed([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = []
        for index, pieces in enumerate(self._pieces):
            text = "".join(piece.text for piece in pieces)
            joined = Piece(text, tuple(token for piece in pieces for token in piece.scored), pieces[-1].finish_reason)
            choices.append(self._choice(index, joined, {"message": {"role": "assistant", "content": text}}))
        kind = "chat.completion" if self._chat else "text_completion"
        return self._header | {"object": kind, "choices": choices, "usage": self._usage()}

    def _streamed(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return self._header | {"object": kind, "choices": choices}

    def _choice(self, index: int, piece: Piece, for_chat: Json) -> Json:
        choice: Json = {"index": index, "finish_reason": piece.finish_reason, "logprobs": None}
        if self._jobs[index].logprobs is not None:
            choice["logprobs"] = _chat_logprobs(piece.scored) if self._chat else self._logprobs(index, piece.scored)
        return choice | (for_chat if self._chat else {"text": piece.text})

    def _logprobs(self, index: int, tokens: Sequence[ScoredToken]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            # Two tokens may be spelt alike, and the likelier must win.
            "top_logprobs": [None if token.logprob is None else dict(token.likeliest[::-1]) for token in tokens],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        new = sum(piece.new_tokens for pieces in self._pieces for piece in pieces)
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _chat_logprobs(tokens: Sequence[ScoredToken]) -> Json:
    def entry(text: str, logprob: float | None) -> Json:
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    listed = [entry(one.text, one.logprob) | {"top_logprobs": [entry(*top) for top in one.likeliest]} for one in tokens]
    return {"content": listed}


def error_body(message: str, status: int, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
