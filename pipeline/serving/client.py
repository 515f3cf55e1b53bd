"""Asks any server that has the OpenAI API for greedy answers."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from pipeline.errors import InputError
from pipeline.text.chats import Chat

_TIMEOUT_S = 600
_PROBE = [10, 11, 12]  # token ids that every model has
_TOP_LOGPROBS = 5  # the most that every server allows


@dataclass(frozen=True)
class Query:
    model: str
    prompt: Chat | str | list[int]
    max_tokens: int
    stops: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    finish_reason: str | None
    prompt_tokens: int | None  # as the server counts them, if it tells
    new_tokens: int
    first_token_s: float


class Server:
    def __init__(self, url: str, api_key: str | None, extra_body: dict[str, Any], concurrency: int) -> None:
        self.url = url
        self.concurrency = concurrency
        # Without a key of ours the library would send $OPENAI_API_KEY, which is meant for another server.
        self._client = openai.OpenAI(base_url=url, api_key=api_key or "none", timeout=_TIMEOUT_S, max_retries=3)
        self._greedy = {"temperature": 0, "repetition_penalty": 1.0} | extra_body

    def models(self) -> list[str]:
        with self._explained():
            return [model.id for model in self._client.models.list()]

    def ask_all(self, queries: Sequence[Query]) -> list[Reply]:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            return list(pool.map(self.ask, queries))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask(self, query: Query) -> Reply:
        start = time.perf_counter()
        arrivals = []
        texts = []
        reason = usage = None
        with self._explained():
            for chunk in self._create(query, stream=True, stream_options={"include_usage": True}):
                usage = chunk.usage or usage
                for choice in chunk.choices or ():
                    reason = choice.finish_reason or reason
                    if text := choice.delta.content if isinstance(query.prompt, Chat) else choice.text:
                        arrivals.append(time.perf_counter())
                        texts.append(text)
        if reason is None:
            raise InputError(f"{self.url} broke off an answer, or is no OpenAI API.", "See the server's log.")
        return Reply(
            text="".join(texts),
            finish_reason=reason,
            prompt_tokens=usage.prompt_tokens if usage else None,
            new_tokens=usage.completion_tokens if usage else len(texts),
            first_token_s=min(arrivals, default=time.perf_counter()) - start,
        )

    def alternatives(self, query: Query) -> list[tuple[str, dict[str, float]]]:
        """Each token of its answer, with the log-probabilities of the likeliest there. Empty if it has none."""
        chat = isinstance(query.prompt, Chat)
        options = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if chat else {"logprobs": _TOP_LOGPROBS}
        with self._explained():
            try:
                found = self._create(query, **options).choices[0].logprobs
            except openai.BadRequestError:
                return []
            given = found.model_dump(warnings=False) if found else {}
            if listed := given.get("content"):
                return [(one["token"], _by_token(one["top_logprobs"] or ())) for one in listed]
            return list(zip(given.get("tokens") or (), given.get("top_logprobs") or (), strict=False))

    def scores_prompts(self, model: str) -> bool:
        """Whether it gives the log-probabilities of a prompt's own tokens."""
        with self._explained():
            try:
                found = self._create(Query(model, _PROBE, 1), echo=True, logprobs=1).choices[0].logprobs
            except (openai.BadRequestError, openai.InternalServerError):
                return False
        return bool(found) and len(found.token_logprobs or ()) >= len(_PROBE)

    def score(self, model: str, ids: list[int]) -> list[tuple[float, bool]]:
        """For each token but the first: its log-probability, and whether it was the likeliest."""
        with self._explained():
            found = self._create(Query(model, ids, 1), echo=True, logprobs=1).choices[0].logprobs
            pairs = zip(found.token_logprobs[1 : len(ids)], found.top_logprobs[1 : len(ids)], strict=True)
            return [(logprob, logprob >= max(top.values())) for logprob, top in pairs]

    def _create(self, query: Query, **options: Any) -> Any:
        """By `post`, since the library's own method for /completions is deprecated."""
        body = {"model": query.model, "max_tokens": query.max_tokens, **self._greedy, **options}
        if query.stops:
            body["stop"] = list(query.stops)
        whole: Any
        chunk: Any
        if isinstance(query.prompt, Chat):
            path = "/chat/completions"
            body |= query.prompt.plain()
            whole, chunk = ChatCompletion, ChatCompletionChunk
        else:
            path = "/completions"
            body["prompt"] = query.prompt
            whole = chunk = Completion
        stream = options.get("stream", False)
        return self._client.post(path, body=body, cast_to=whole, stream=stream, stream_cls=openai.Stream[chunk])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            remedy = "Start the server, and give its address with http:// and /v1."
            raise InputError(f"{self.url} cannot be reached: {cause}", remedy) from error
        except openai.AuthenticationError as error:
            raise InputError(f"{self.url} refuses the API key.", "Give the right one with --api_key.") from error
        except openai.APIError as error:
            remedy = "The address usually ends in /v1." if isinstance(error, openai.NotFoundError) else ""
            raise InputError(f"{self.url} refuses a request: {error.message[:300]!r}", remedy) from error
        except (AttributeError, TypeError, ValueError) as error:  # the library hands on whatever came
            raise InputError(f"{self.url} does not answer as the OpenAI API does.", "Check the address.") from error


def _by_token(listed: Iterable[dict[str, Any]]) -> dict[str, float]:
    return {entry["token"]: entry["logprob"] for entry in listed}
