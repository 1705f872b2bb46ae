"""The driver's handles on objects that live in the runtimes."""

import itertools
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.runtime import pickling


class Handle:
    """Among a call's arguments, it arrives as the host's own instance."""


class SpawnedObjects:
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
        return pickling.spawned, (self._keys[value],)
