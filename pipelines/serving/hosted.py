"""A model as a replica holds it: in its own process, or on a slice. Neither blocks the event loop once it is made."""

import asyncio
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import tpu_ray
from pipelines.serving.pyfunc import LanguageModel, load
from pipelines.serving.request import Completion, Request
from pipelines.serving.stored import MANIFEST, WEIGHTS, Manifest
from tpu_ray.core import Timeouts
from tpu_ray.core.transfer import File, folder_on_this_host, upload

# Long enough for a failed replica to let go of the slice, and short enough for someone who is waiting at a prompt.
SLICE_BUSY_S = 30
_MAX_CALLS = 2  # One runs, and the next is ready on the hosts.


class OnCpu:
    """Runs requests one at a time in the replica's own process."""

    def __init__(self, folder: Path) -> None:
        self._model = load(folder)
        self._one_at_a_time = ThreadPoolExecutor(1)

    async def generate(self, request: Request) -> Completion:
        return await asyncio.wrap_future(self._one_at_a_time.submit(self._model.generate, request))

    def check_health(self) -> None:
        """It lives as long as the replica's process does."""

    def close(self) -> None:
        self._one_at_a_time.shutdown(wait=False, cancel_futures=True)


class OnSlice:
    """Runs each request as a gang call on a slice that it has reserved."""

    def __init__(self, folder: Path, slice_name: str, options: dict[str, Any]) -> None:
        timeouts = {"slice_busy_s": SLICE_BUSY_S, **(options.get("timeouts") or {})}
        self._timeouts, self._context = Timeouts.of(timeouts), Manifest.read(folder).context
        options = {**options, "timeouts": timeouts}
        self._room = asyncio.Semaphore(_MAX_CALLS)
        self._calls: set[asyncio.Task[Completion]] = set()  # The loop holds its tasks only weakly.
        self._gang = tpu_ray.reserve(slice_name, **options)
        try:
            files = [File.at(folder / name, folder) for name in (MANIFEST, WEIGHTS)]
            copy = f"model-{uuid.uuid4().hex}"
            upload("The model", files, copy, partial(self._gang.run, timeout_s=self._timeouts.slow_phase_s))
            self._model = self._gang.spawn(_load_shards, copy, timeout_s=self._timeouts.slow_phase_s)
            # The first collective connects the hosts, and no client should wait for that.
            self._gang.run(_generate, self._model, Request(" ", 1), timeout_s=self._timeouts.slow_phase_s)
        except BaseException:
            self._gang.close()
            raise

    async def generate(self, request: Request) -> Completion:
        request.new_tokens(len(request.prompt.encode()), self._context)  # A bad request never reaches the hosts.
        # A gang call can't be cancelled, so it keeps its room until it ends, even if its client hangs up.
        await self._room.acquire()
        call = asyncio.create_task(self._call(request))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(lambda _: self._room.release())
        return await asyncio.shield(call)

    async def _call(self, request: Request) -> Completion:
        pending = await asyncio.to_thread(
            self._gang.submit, _generate, self._model, request, timeout_s=self._timeouts.stall_s
        )
        completion: Completion = (await pending)[0]
        return completion

    def check_health(self) -> None:
        self._gang.check_health()

    def close(self) -> None:
        self._gang.close()


# The rest runs on the hosts.


def _load_shards(copy: str) -> LanguageModel:
    import jax

    from pipelines.serving.reference_model import ReferenceModel

    folder = Path(folder_on_this_host(copy))
    try:
        return ReferenceModel(folder, jax.devices())
    finally:
        shutil.rmtree(folder)


def _generate(model: LanguageModel, request: Request) -> Completion:
    return model.generate(request)
