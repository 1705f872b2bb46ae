"""HTTP in front of the engine: OpenAI's routes below /v1, and the plain route everywhere else."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse

from pipelines.serving.engine import Engine
from pipelines.serving.openai_api import Answer, ApiError, ChatRequest, CompletionRequest, error_body
from pipelines.serving.request import MAX_BODY_BYTES, Completion, Request, TooLarge
from tpu_ray import GangError
from tpu_ray.core import InputError, redact, size

# A client that is cut off while it sends sees a broken pipe, and not our answer.
_MAX_DISCARDED_BYTES = 64 * 2**20
_BODY_TIMEOUT_S = 10
_REQUESTS: dict[str, type[CompletionRequest | ChatRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
}


class Routes:
    """Answers one model's requests."""

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        """A request may give any of the `names` as its model. Answers give the first."""
        self._engine, self._model, self._names = engine, engine.model, names
        self._card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "tpu-ray"}

    async def answer(self, http: HttpRequest) -> Response:
        path = http.scope["path"].removeprefix(http.scope.get("root_path", "").rstrip("/")).rstrip("/")
        is_openai = path.startswith("/v1/")
        try:
            return await (self._openai(http, path) if is_openai else self._plain(http))
        except Exception as error:
            problem, status = _explained(error)
            allowed = {"Allow": "GET" if path.startswith("/v1/models") else "POST"} if status == 405 else None
            return JSONResponse(error_body(problem, status) if is_openai else {"error": str(problem)}, status, allowed)

    async def _plain(self, http: HttpRequest) -> Response:
        _require_method(http, "POST")
        request = Request.parse(await _body(http))
        generation = await asyncio.to_thread(request.generation, self._model.vocabulary, self._model.context)
        await self._engine.finish([generation])
        return JSONResponse(asdict(Completion.of(generation)))

    async def _openai(self, http: HttpRequest, path: str) -> Response:
        if f"{path}/".startswith("/v1/models/"):
            _require_method(http, "GET")
            self._require_name(name := path.removeprefix("/v1/models").removeprefix("/") or None)
            return JSONResponse(self._card if name else {"object": "list", "data": [self._card]})
        if path not in _REQUESTS:
            known = ", ".join(["/v1/models", *_REQUESTS])
            raise ApiError(f"There is no route {path[:80]!r}. The routes are {known}.", code="unknown_url", status=404)
        _require_method(http, "POST")
        request = _REQUESTS[path].parse(await _body(http))
        self._require_name(request.model)
        generations = await asyncio.to_thread(request.generations, self._model.vocabulary, self._model.context)
        answer = Answer(request, self._names[0], generations)
        if request.stream:
            return StreamingResponse(self._events(answer), media_type="text/event-stream")
        await self._engine.finish(generations)
        return JSONResponse(answer.whole())

    async def _events(self, answer: Answer) -> AsyncIterator[str]:
        """The status has been sent by now, so a failure is an event."""
        try:
            async with aclosing(self._engine.stream(answer.generations)) as stream:
                async for index, text, is_last in stream:
                    yield _event(answer.part(index, text, is_last))
            for part in answer.last_parts():
                yield _event(part)
        except Exception as error:
            yield _event(error_body(*_explained(error)))
        yield "data: [DONE]\n\n"

    def _require_name(self, name: str | None) -> None:
        if name is not None and name not in self._names:
            problem = f"The model {name[:80]!r} does not exist. This route serves {self._names[0]!r}."
            raise ApiError(problem, "model", "model_not_found", 404)


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _explained(error: Exception) -> tuple[Exception | str, int]:
    if isinstance(error, InputError):
        return error, error.status if isinstance(error, ApiError) else 413 if isinstance(error, TooLarge) else 400
    if isinstance(error, GangError):
        return redact(f"The slice failed: {error.diagnosis.summary}"), 503
    logging.getLogger("ray.serve").error("A request failed.", exc_info=error)
    return f"The model failed with {type(error).__name__}. The replica's log has the rest.", 500


def _require_method(http: HttpRequest, method: str) -> None:
    if http.method != method:
        raise ApiError(f"Use {method}.", status=405)


async def _body(http: HttpRequest) -> bytes:
    body, received = bytearray(), 0
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in http.stream():
                received += len(chunk)
                if received <= MAX_BODY_BYTES:
                    body += chunk
                elif received > _MAX_DISCARDED_BYTES:
                    break
    except TimeoutError:
        if received <= MAX_BODY_BYTES:
            raise ApiError(f"The request's body had not all arrived after {_BODY_TIMEOUT_S} s.", status=408) from None
    if received > MAX_BODY_BYTES:
        raise TooLarge(f"A request may have at most {size(MAX_BODY_BYTES)}.")
    return bytes(body)
