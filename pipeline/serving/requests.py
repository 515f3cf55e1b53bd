"""The bodies of the requests that `serve` takes."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from pipeline.errors import InputError
from pipeline.runtime.runner import Sampling
from pipeline.text.chats import as_chat
from pipeline.text.tokenizer import Tokenizer

_MOST_CHOICES = 16
_MOST_LOGPROBS = 20
# The API has these, and a request that relied on one would get a wrong answer. Each may have its neutral values.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "min_p": (0,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}
StopText = Annotated[str, Field(min_length=1, max_length=256)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class GenerationRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=_MOST_CHOICES)
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def refuse_what_is_not_built(self) -> None:
        for key, value in (self.model_extra or {}).items():
            if key in _NOT_BUILT and value not in (None, *_NOT_BUILT[key]):
                raise InputError(f"`{key}` is not supported.", "Leave it out.")

    def sampling(self, defaults: Mapping[str, float], new_tokens: int) -> Sampling:
        """What the request leaves out is as the model's makers have it, and else greedy."""
        given = {key: getattr(self, key) for key in ("temperature", "top_p", "top_k", "repetition_penalty")}
        settings = dict(defaults) | {key: value for key, value in given.items() if value is not None}
        penalty = settings.get("repetition_penalty", 1.0)
        temperature = settings.get("temperature", 1.0 if self.top_p or self.top_k else 0.0)
        if temperature < 1e-5 or settings.get("top_p") == 0:
            return Sampling(max_new_tokens=new_tokens, repetition_penalty=penalty)
        return Sampling(
            max_new_tokens=new_tokens,
            repetition_penalty=penalty,
            temperature=temperature,
            top_k=max(int(settings.get("top_k", 0)), 0),
            top_p=settings.get("top_p", 1.0),
            seed=secrets.randbits(31) if self.seed is None else self.seed % 2**31,
        )


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)
    echo: bool | None = None

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        given: Any = [self.prompt] if one else self.prompt
        if len(given) * (self.n or 1) > _MOST_CHOICES:
            raise InputError(f"A request gets at most {_MOST_CHOICES} answers.", "Send fewer prompts at once.")
        return [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in given]


class ChatRequest(GenerationRequest):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    modalities: list[Literal["text"]] | None = None

    def prompts(self, tokenizer: Tokenizer) -> list[list[int]]:
        turns = [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in self.messages]
        chat = as_chat("The request", {"messages": turns, "tools": self.tools, "documents": self.documents})
        assert chat
        return [tokenizer.for_chat().encode_chat(**chat.plain())]
