"""The Ray Serve replica: HTTP in front of a hosted model."""

import asyncio
import os
import threading
from collections.abc import Callable
from dataclasses import asdict

from ray import serve
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse

from pipelines.serving.hosted import OnCpu, OnSlice
from pipelines.serving.lease import Lease
from pipelines.serving.request import MAX_BODY_BYTES, Request, TooLarge
from tpu_ray import GangError
from tpu_ray.core import InputError, redact, size

# A client that is cut off while it sends sees a broken pipe, and not our answer.
_MAX_DISCARDED_BYTES = 64 * 2**20
_BODY_TIMEOUT_S = 10


class _TooSlow(InputError):
    """A client did not send its request in time."""


class Replica:
    """The Ray Serve deployment: it turns HTTP requests into calls to the model."""

    _model: OnCpu | OnSlice | None = None

    async def __init__(self, make_model: Callable[[], OnCpu | OnSlice], lease: Lease, application: str) -> None:  # type: ignore[misc]
        # Not in the runtime_env, which a gang's hosts would inherit.
        os.environ.update(JAX_PLATFORMS="cpu", PJRT_DEVICE="CPU")
        lease.require_shared()
        threading.Thread(target=_end_with_owner, args=(lease, application), daemon=True).start()
        try:
            self._model = await asyncio.to_thread(make_model)
        except (GangError, InputError) as error:
            lease.leave_failure(error)
            raise
        except Exception as error:
            lease.leave_failure(InputError(f"The model can't be loaded. {type(error).__name__}: {error}"))
            raise

    async def __call__(self, http: HttpRequest) -> JSONResponse:
        assert self._model
        if http.method != "POST":
            return JSONResponse({"error": "Use POST."}, 405, {"Allow": "POST"})
        try:
            return JSONResponse(asdict(await self._model.generate(Request.parse(await _body(http)))))
        except InputError as error:
            return JSONResponse({"error": str(error)}, {TooLarge: 413, _TooSlow: 408}.get(type(error), 400))
        except GangError as error:
            return JSONResponse({"error": redact(f"The slice failed: {error.diagnosis.summary}")}, 503)

    async def check_health(self) -> None:
        if self._model:
            self._model.check_health()

    async def __del__(self) -> None:
        if self._model:
            await asyncio.to_thread(self._model.close)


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
            raise _TooSlow(f"The request's body had not all arrived after {_BODY_TIMEOUT_S} s.") from None
    if received > MAX_BODY_BYTES:
        raise TooLarge(f"A request may have at most {size(MAX_BODY_BYTES)}.")
    return bytes(body)


def _end_with_owner(lease: Lease, application: str) -> None:
    """Serve's applications outlive their driver, and this one may hold a slice that is paid by the hour."""
    lease.wait_until_abandoned()
    serve.delete(application)
