"""A call on its way through the gang: its arguments as bytes that actors relay unopened, and its pending result."""

import asyncio
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import ray

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.gang.actors import ActorGroup
from tpu_ray.runtime import serialization

Payload = Any
"""Bytes, or an ObjectRef to them."""

# Past this, one copy in the object store beats a copy in each host's request.
_MAX_INLINE = 100_000
# Python handles a signal that came just before a wait only once that wait has ended.
_SIGNAL_CHECK_S = 0.25


@dataclass(frozen=True)
class PerHost:
    """What `per_host` gives."""

    items: tuple[Any, ...]


def per_host(items: Iterable[Any]) -> PerHost:
    """An argument of which each host gets its own item, by rank."""
    return PerHost(tuple(items))


@dataclass(frozen=True)
class Packed:
    """A function and its arguments, as bytes."""

    function: Payload
    attachments: list[list[Payload]]
    """By rank."""


# Unpickling a jax.Array starts a backend, so an ObjectRef is opened in a worker that can only see the CPU.
@ray.remote(num_cpus=0, num_returns=2, runtime_env={"env_vars": {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}})
def _repack(value: Any) -> tuple[bytes, None]:
    return serialization.dumps(value), None


class _Packer:
    """Pickles one call, and sets aside what differs by host or lies in Ray's object store."""

    def __init__(self, hosts: ActorGroup, special: serialization.Reducer) -> None:
        self.attachments: list[list[Payload]] = [[] for _ in hosts.nodes]
        self.repacking: list[Any] = []
        self._hosts, self._special = hosts, special
        self._rank: int | None = None

    def payload(self, value: Any) -> Payload:
        data = serialization.dumps(value, self._reduce)
        return self._hosts.store(data) if len(data) > _MAX_INLINE else data

    def _reduce(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef):
            refs: Any = _repack.remote(value)
            payload, done = refs
            self.repacking.append(done)
            ranks = range(len(self.attachments)) if self._rank is None else [self._rank]
            for rank in ranks:
                self.attachments[rank].append(payload)
            return serialization.attachment, (len(self.attachments[ranks[0]]) - 1,)
        if isinstance(value, PerHost):
            self._attach_items(value.items)
            return serialization.attachment, (len(self.attachments[0]) - 1,)
        return self._special(value)

    def _attach_items(self, items: tuple[Any, ...]) -> None:
        if self._rank is not None:
            raise InputError("per_host can't be used inside another per_host.")
        if len(items) != len(self.attachments):
            raise InputError(f"per_host has {len(items)} items, but the gang has {len(self.attachments)} hosts.")
        packed = []
        for self._rank, item in enumerate(items):
            packed.append(self.payload(item))
        self._rank = None
        # Items may have brought attachments of their own, and all hosts must find theirs at one index.
        index = max(map(len, self.attachments))
        for own, payload in zip(self.attachments, packed, strict=True):
            own += [b""] * (index - len(own)) + [payload]


def pack(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    hosts: ActorGroup,
    special: serialization.Reducer,
    timeout_s: float | None,
) -> Packed:
    """Waits for any ObjectRef, so that one that fails does so before any host has the call."""
    packer = _Packer(hosts, special)
    payload = packer.payload((function, args, kwargs))
    if packer.repacking:
        try:
            ray.get(packer.repacking, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            summary = f"an ObjectRef among the arguments was not ready after {timeout_s} s"
            raise GangError(Diagnosis(Cause.USER_ERROR, summary, "Look at its task, or raise timeout_s.")) from None
    return Packed(payload, packer.attachments)


class Kind(Enum):
    """Decides how a call is watched, and what its failure means for the runtimes."""

    PLAIN = auto()
    START = auto()
    """Starts the framework. If it fails anywhere, no runtime is of any use."""
    SETUP = auto()
    """Later calls rely on it, so its failure stops the runtimes too."""
    STEP = auto()
    """Watched for stalls from its start. Other calls are watched once they use `report`."""
    DRAIN = auto()
    """Follows a call that raised on some hosts, to see whether the others are stuck."""
    SCRIPT = auto()
    """Has succeeded on a host when the runtime exits with status 0."""


@dataclass
class GangCall:
    """One call, from when it is submitted until it has ended on every host."""

    name: str
    packed: Packed | None
    kind: Kind = Kind.PLAIN
    timeout_s: float | None = None
    own_deadline: str | None = None
    """Which of the timeouts `timeout_s` is, if tpu_ray makes this call for itself."""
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
        while not self._future.done():
            with suppress(TimeoutError):
                self._future.exception(_SIGNAL_CHECK_S)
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


class Handle:
    """Among a call's arguments, it arrives as the host's own instance."""


class SpawnedObjects:
    """Knows which object in the runtimes each handle stands for."""

    def __init__(self) -> None:
        self._keys: weakref.WeakKeyDictionary[Handle, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._released: deque[int] = deque()

    def register(self, handle: Handle) -> int:
        """The objects are freed with the first call after the handle has been dropped."""
        key = self._keys[handle] = next(self._counter)
        weakref.finalize(handle, self._released.append, key)
        return key

    def take_released(self) -> list[int]:
        released = []
        with suppress(IndexError):  # Another thread may be taking them too.
            while True:
                released.append(self._released.popleft())
        return released

    def forget(self) -> None:
        self._keys.clear()

    def reduce(self, value: Any) -> Any:
        if not isinstance(value, Handle):
            return None
        if value not in self._keys:
            summary = "this object is gone: it was spawned before the last restart, or by another gang"
            raise GangError(Diagnosis(Cause.USER_ERROR, summary, "Call gang.spawn again."))
        return serialization.spawned, (self._keys[value],)
