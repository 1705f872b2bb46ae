"""The requests, answers and errors of OpenAI's API, as far as they are served."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipelines.data.chat import checked_messages
from pipelines.serving.batching import Generation, Sampling
from pipelines.serving.request import MAX_NEW_TOKENS
from pipelines.serving.vocabulary import Vocabulary
from tpu_ray.core import InputError

MAX_CHOICES = 64

_IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Clients send these at their defaults. At any other value they would change the answer, so they are not ignored.
_ONLY_AT = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("logprobs", "echo"), (False,)),
    "best_of": (1,),
    "logit_bias": ({},),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}

_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ApiError(InputError):
    """A refusal, with what OpenAI's form of an error says beside its message."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def error_body(error: Exception | str, status: int) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {
        "error": {"message": str(error), "type": kind, **{key: getattr(error, key, None) for key in ("param", "code")}}
    }


class _StreamOptions(BaseModel):
    """What a stream has beside the text."""

    include_usage: bool = False


class _Request(BaseModel):
    """What both kinds of request take. A null is the same as a field that is left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(default_factory=list)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """What a whole answer is called, and a part of a streamed one."""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = json.loads(body)
            json.dumps(fields, ensure_ascii=False).encode()  # Half of a surrogate pair fails here.
        except (ValueError, RecursionError):
            raise ApiError("The body is not JSON of valid Unicode.") from None
        if not isinstance(fields, dict):
            raise ApiError("The body is not a JSON object.")
        fields = {name: value for name, value in fields.items() if value is not None and name not in _IGNORED}
        for name, allowed in _ONLY_AT.items():
            if fields.pop(name, allowed[0]) not in allowed:
                raise ApiError(f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])[:80]
            problem = "this is no argument that is supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(f"{name}: {problem}.", name) from None

    def _generations(
        self, vocabulary: Vocabulary, context: int, prompts: list[list[int]], asked: int | None, usual: int
    ) -> list[Generation]:
        field = "messages" if isinstance(self, ChatRequest) else "prompt"
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"One request can ask for at most {MAX_CHOICES} texts.", "n")
        generations = []
        for prompt in prompts:
            if not prompt:
                raise ApiError("The model's tokenizer finds no token in the prompt.", field)
            if len(prompt) + (asked or 1) > context:
                problem = f"This model's context is {context} tokens. The prompt has {len(prompt)}"
                raise ApiError(f"{problem}, and {asked or 1} more are asked for.", field, "context_length_exceeded")
            for index in range(self.n):
                seed = None if self.seed is None else (self.seed + index) % 2**64
                stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
                sampling, most = Sampling(self.temperature, self.top_p, seed, stop), min(usual, context - len(prompt))
                generations.append(Generation(vocabulary, prompt, asked or most, sampling, continues=field == "prompt"))
        return generations


class CompletionRequest(_Request):
    """POST /v1/completions."""

    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)]

    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def generations(self, vocabulary: Vocabulary, context: int) -> list[Generation]:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        return self._generations(vocabulary, context, list(map(vocabulary.encode, prompts)), self.max_tokens, usual=16)

    def content(self, text: str, *, is_whole: bool, is_first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatRequest(_Request):
    """POST /v1/chat/completions."""

    messages: list[Any] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def generations(self, vocabulary: Vocabulary, context: int) -> list[Generation]:
        try:
            prompt = vocabulary.encode_chat(checked_messages(self.messages))
        except InputError as error:
            raise ApiError(f"messages: {error}", "messages") from None
        asked = self.max_completion_tokens or self.max_tokens
        return self._generations(vocabulary, context, [prompt], asked, usual=MAX_NEW_TOKENS)

    def content(self, text: str, *, is_whole: bool, is_first: bool) -> dict[str, Any]:
        return {"message" if is_whole else "delta": {**({"role": "assistant"} if is_first else {}), "content": text}}


class Answer:
    """The answer to one request, whole or in parts."""

    def __init__(self, request: CompletionRequest | ChatRequest, model: str, generations: Sequence[Generation]) -> None:
        self._request, self.generations = request, generations
        self._head = {"id": f"{request.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(index, own.text, True, is_whole=True) for index, own in enumerate(self.generations)]
        return {**self._head, "object": self._request.objects[0], "choices": choices, "usage": self._usage()}

    def part(self, index: int, text: str, is_last: bool) -> dict[str, Any]:
        choices = [self._choice(index, text, is_last, is_whole=False)]
        return {**self._head, "object": self._request.objects[1], "choices": choices}

    def last_parts(self) -> list[dict[str, Any]]:
        part = {**self._head, "object": self._request.objects[1], "choices": [], "usage": self._usage()}
        return [part] * self._request.stream_options.include_usage

    def _choice(self, index: int, text: str, is_last: bool, *, is_whole: bool) -> dict[str, Any]:
        content = self._request.content(text, is_whole=is_whole, is_first=index not in self._begun)
        self._begun.add(index)
        finish_reason = self.generations[index].finish_reason if is_last else None
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(own.prompt) for own in self.generations[:: self._request.n])
        new = sum(len(own.new) for own in self.generations)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
