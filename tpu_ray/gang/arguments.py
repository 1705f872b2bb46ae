"""Turns a function and its arguments into bytes that the actors can relay unopened."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ray

from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.errors import InputError
from tpu_ray.host import parcels
from tpu_ray.runtime import pickling

Parcel = Any
"""Bytes, or an ObjectRef to them."""

# Past this, one copy in the object store beats a copy in each host's request.
_LARGEST_INLINE = 100_000


@dataclass(frozen=True)
class PerHost:
    items: tuple[Any, ...]


def per_host(items: Iterable[Any]) -> PerHost:
    """An argument of which each host gets its own item, by rank."""
    return PerHost(tuple(items))


@dataclass(frozen=True)
class Packed:
    function: Parcel
    attachments: list[list[Parcel]]
    """By rank."""


# Unpickling a jax.Array starts a backend, so an ObjectRef is opened in a worker that can only see the CPU.
@ray.remote(num_cpus=0, num_returns=2, runtime_env={"env_vars": {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}})
def _repack(value: Any) -> tuple[bytes, None]:
    return pickling.dumps(value), None


class _Packer:
    def __init__(self, num_hosts: int, special: pickling.Reducer) -> None:
        self.attachments: list[list[Parcel]] = [[] for _ in range(num_hosts)]
        self.repacking: list[Any] = []
        self._special = special
        self._rank: int | None = None

    def parcel(self, value: Any) -> Parcel:
        data = pickling.dumps(value, self._reduce)
        return parcels.store(data) if len(data) > _LARGEST_INLINE else data

    def _reduce(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef):
            refs: Any = _repack.remote(value)
            parcel, done = refs
            self.repacking.append(done)
            ranks = range(len(self.attachments)) if self._rank is None else [self._rank]
            for rank in ranks:
                self.attachments[rank].append(parcel)
            return pickling.attachment, (len(self.attachments[ranks[0]]) - 1,)
        if isinstance(value, PerHost):
            self._attach_items(value.items)
            return pickling.attachment, (len(self.attachments[0]) - 1,)
        return self._special(value)

    def _attach_items(self, items: tuple[Any, ...]) -> None:
        if self._rank is not None:
            raise InputError("per_host can't be used inside another per_host.")
        if len(items) != len(self.attachments):
            raise InputError(f"per_host has {len(items)} items, but the gang has {len(self.attachments)} hosts.")
        packed = []
        for self._rank, item in enumerate(items):
            packed.append(self.parcel(item))
        self._rank = None
        # Items may have brought attachments of their own, and all hosts must find theirs at one index.
        index = max(map(len, self.attachments))
        for own, parcel in zip(self.attachments, packed, strict=True):
            own += [b""] * (index - len(own)) + [parcel]


def pack(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    num_hosts: int,
    special: pickling.Reducer,
    timeout_s: float | None,
) -> Packed:
    """Waits for any ObjectRef, so that one that fails does so before any host has the call."""
    packer = _Packer(num_hosts, special)
    parcel = packer.parcel((function, args, kwargs))
    if packer.repacking:
        try:
            ray.get(packer.repacking, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            summary = f"an ObjectRef among the arguments was not ready after {timeout_s} s"
            raise GangError(Diagnosis(Cause.USER_ERROR, summary, "Look at its task, or raise timeout_s.")) from None
    return Packed(parcel, packer.attachments)
