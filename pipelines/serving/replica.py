"""The Ray Serve replica: it loads one model, answers for it, and lets go of it."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from ray import serve
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pipelines.serving.engine import Engine
from pipelines.serving.hosted import OnCpu, OnSlice
from pipelines.serving.lease import Lease
from pipelines.serving.routes import Routes
from tpu_ray import GangError
from tpu_ray.core import InputError

MakeModel = Callable[[Path], OnCpu | OnSlice]
"""Takes a folder for files that are needed only while the model loads."""


class Replica:
    """The Ray Serve deployment. With a `lease`, its application ends when the command that holds that does."""

    _model: OnCpu | OnSlice | None = None

    async def __init__(  # type: ignore[misc]
        self, make_model: MakeModel, names: Sequence[str], lease: Lease | None = None, application: str = ""
    ) -> None:
        # Not in the runtime_env, which a gang's hosts would inherit.
        os.environ.update(JAX_PLATFORMS="cpu", PJRT_DEVICE="CPU")
        if lease:
            lease.require_shared()
            threading.Thread(target=_end_with_owner, args=(lease, application), daemon=True).start()
        try:
            with tempfile.TemporaryDirectory(prefix="tpu-ray-model-") as scratch:
                self._model = await asyncio.to_thread(make_model, Path(scratch))
        except Exception as error:
            if lease:
                other = InputError(f"The model can't be loaded. {type(error).__name__}: {error}")
                lease.leave_failure(error if isinstance(error, GangError | InputError) else other)
            raise
        self._routes = Routes(Engine(self._model), names)

    async def __call__(self, http: HttpRequest) -> Response:
        return await self._routes.answer(http)

    async def check_health(self) -> None:
        if self._model:
            self._model.check_health()

    async def __del__(self) -> None:
        if self._model:
            await asyncio.to_thread(self._model.close)


def _end_with_owner(lease: Lease, application: str) -> None:
    """Serve's applications outlive their driver, and this one may hold a slice that is paid by the hour."""
    lease.wait_until_abandoned()
    serve.delete(application)
