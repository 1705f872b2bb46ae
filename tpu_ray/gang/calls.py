"""A call on its way through the gang."""

import asyncio
import pickle
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from tpu_ray.diagnosis.finding import GangError
from tpu_ray.gang.arguments import Packed


class Kind(Enum):
    PLAIN = auto()
    START = auto()
    """Starts the framework. If it fails anywhere, no runtime is of any use."""
    STEP = auto()
    """Watched for stalls from its start. Other calls are watched once they use `report`."""
    DRAIN = auto()
    """Follows a call that raised on some hosts, to see whether the others are stuck."""
    SCRIPT = auto()
    """Has succeeded on a host when the runtime exits with status 0."""


@dataclass
class GangCall:
    name: str
    packed: Packed | None
    kind: Kind = Kind.PLAIN
    timeout_s: float | None = None
    own_deadline: str | None = None
    """Which of the timeouts `timeout_s` is, if tpu_ray makes this call for itself."""
    code: dict[str, bytes] = field(default_factory=dict)
    released: list[int] = field(default_factory=list)
    future: Future[list[bytes]] = field(default_factory=Future)
    number: int = -1
    replies: dict[int, bytes | None] = field(default_factory=dict)
    """By rank; None where the host raised."""
    began: float = 0
    """When it got to the front of the queue."""

    def __post_init__(self) -> None:
        self.future.set_running_or_notify_cancel()  # So that no waiter can cancel it.


class PendingCall:
    """What `submit` gives."""

    def __init__(self, future: Future[list[bytes]], after: Callable[[], None]) -> None:
        self._future = future
        self._after = after

    def done(self) -> bool:
        return self._future.done()

    def result(self) -> list[Any]:
        """Waits for every host, and gives their results in rank order. Raises GangError if any host failed."""
        self._future.exception()
        self._after()
        return self._results

    def __await__(self) -> Generator[Any, None, list[Any]]:
        """`result` for an event loop. Cancelling the wait leaves the call running: it is on every host, or on none."""
        return self._awaited().__await__()

    async def _awaited(self) -> list[Any]:
        with suppress(GangError):
            await asyncio.wrap_future(self._future)
        return await asyncio.to_thread(self.result)

    @cached_property
    def _results(self) -> list[Any]:
        return [pickle.loads(reply) for reply in self._future.result()]
