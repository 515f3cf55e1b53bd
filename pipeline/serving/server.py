"""The OpenAI API in front of one engine."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipeline.errors import EnginesmithError, InputError, UnsupportedError
from pipeline.runtime.runner import Prompt
from pipeline.serving.answering import Job, Piece
from pipeline.serving.queueing import EngineQueue, QueueFullError
from pipeline.serving.requests import ChatRequest, CompletionRequest
from pipeline.serving.responses import Responder, error_body

T = TypeVar("T")
Pieces = AsyncIterator[tuple[int, Piece]]
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
_CLIENT_LEFT = 499


@dataclass(frozen=True, kw_only=True)
class Service:
    queue: EngineQueue
    models: Mapping[str, int]  # the adapter of each name
    defaults: Mapping[str, float]  # for sampling
    api_key: str | None
    most_bytes: int  # of a request

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)
        guarded: dict[str, Any] = {"dependencies": [Depends(self._check_key)], "response_model": None}
        app.get("/health")(self._health)
        app.get("/v1/models", **guarded)(self._list_models)
        app.get("/v1/models/{name}", **guarded)(self._describe_model)
        app.post("/v1/completions", **guarded)(self._complete)
        app.post("/v1/chat/completions", **guarded)(self._chat)
        for kind in (HTTPException, EnginesmithError, QueueFullError, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self._refuse)
        return app

    async def _health(self) -> dict[str, int]:
        return {"requests": self.queue.present}

    async def _check_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "The API key is wrong or missing. Send `Authorization: Bearer KEY`.")

    async def _list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self._describe_model(name) for name in self.models]}

    async def _describe_model(self, name: str) -> dict[str, Any]:
        self._adapter(name)
        return {"id": name, "object": "model", "created": 0, "owned_by": "enginesmith"}

    async def _complete(self, request: Request) -> Response:
        return await self._respond(request, CompletionRequest)

    async def _chat(self, request: Request) -> Response:
        return await self._respond(request, ChatRequest)

    async def _respond(self, request: Request, kind: type[ChatRequest] | type[CompletionRequest]) -> Response:
        body = _parsed(kind, await self._read(request))
        prompts = await run_in_threadpool(body.prompts, self.queue.tokenizer)
        jobs = [job for ids in prompts for job in self._jobs(body, ids)]
        responder = Responder(body.model, jobs, chat=kind is ChatRequest, prompt_tokens=sum(map(len, prompts)))
        pieces = self.queue.run(jobs)
        if not body.stream:
            return JSONResponse(await _unless_gone(request, _whole(pieces, responder)))
        # An error before the first piece can still have its own status.
        first = await _unless_gone(request, anext(pieces))
        usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(_events(first, pieces, responder, usage=usage), media_type="text/event-stream")

    async def _read(self, request: Request) -> bytes:
        # A web page can post other types to a loopback address without the browser asking first.
        if "json" not in request.headers.get("content-type", "").partition(";")[0]:
            raise HTTPException(415, "Send the body as JSON, with `Content-Type: application/json`.")
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self.most_bytes:
                raise HTTPException(413, f"The request is over {self.most_bytes} bytes. See --max_request_kb.")
        return bytes(body)

    def _jobs(self, body: ChatRequest | CompletionRequest, ids: list[int]) -> list[Job]:
        """An answer that would outgrow the engine ends there, with the reason `length`."""
        runner = self.queue.runner
        prompt = Prompt(ids, self._adapter(body.model))
        runner.check_prompt(prompt, "The prompt", new_tokens=1)
        room = runner.limits.max_seq_len - len(ids)
        if isinstance(body, ChatRequest):
            asked = body.max_completion_tokens or body.max_tokens
            logprobs = (body.top_logprobs or 0) if body.logprobs else None
            echo = False
        else:
            asked = body.max_tokens
            logprobs = body.logprobs
            echo = bool(body.echo)
        sampling = body.sampling(self.defaults, room if asked is None else min(asked, room))
        samplings = (replace(sampling, seed=sampling.seed + number) for number in range(body.n or 1))
        continues = isinstance(body, CompletionRequest)
        job = Job(prompt=prompt, sampling=sampling, stops=body.stops, logprobs=logprobs, echo=echo, continues=continues)
        return [replace(job, sampling=one) for one in samplings]

    def _adapter(self, name: str) -> int:
        if name not in self.models:
            raise HTTPException(404, f"There is no model {name!r} here. Use one of: {', '.join(self.models)}.")
        return self.models[name]

    async def _refuse(self, _: Request, error: Exception) -> Response:
        if isinstance(error, QueueFullError):
            message = f"The queue is full, with {self.queue.most_waiting} waiting. Try again, or raise --max_queue."
            return JSONResponse(error_body(message, 429, "queue_full"), 429, {"Retry-After": "1"})
        status, message = _explained(error)
        return JSONResponse(error_body(message, status), status)


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ClientDisconnect):
        return _CLIENT_LEFT, "The client has left."
    if isinstance(error, EnginesmithError):
        status = 400 if isinstance(error, InputError | UnsupportedError) else 500
        return status, f"{error.problem} {error.remedy}".strip().encode(errors="replace").decode()
    return 500, "The server failed. Its log has the cause."


def _parsed(kind: type[ChatRequest] | type[CompletionRequest], text: bytes) -> ChatRequest | CompletionRequest:
    try:
        body = kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"`{first['loc'][0]}`: {first['msg']}." if first["loc"] else f"{first['msg']}.") from error
    body.refuse_what_is_not_built()
    return body


async def _unless_gone(request: Request, work: Awaitable[T]) -> T:
    """The body has been read, so the only message that can still come is that the client has left."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _whole(pieces: Pieces, responder: Responder) -> dict[str, Any]:
    async for index, piece in pieces:
        responder.add(index, piece)
    return responder.whole()


async def _events(first: tuple[int, Piece], rest: Any, responder: Responder, *, usage: bool) -> AsyncIterator[str]:
    def event(index: int, piece: Piece) -> str:
        responder.add(index, piece)
        return _event(responder.chunk(index, piece))

    async with aclosing(rest):
        yield event(*first)
        try:
            async for item in rest:
                yield event(*item)
        except EnginesmithError as error:
            status, message = _explained(error)
            yield _event(error_body(message, status))
            return
    if usage:
        yield _event(responder.usage_chunk())
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
