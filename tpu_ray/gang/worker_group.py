"""The driver's handle on one of tpu_ray's own objects, of which every runtime has one."""

from collections.abc import Callable
from typing import Any

from tpu_ray.gang.calls import Handle, Kind, PendingCall
from tpu_ray.gang.controller import GangController
from tpu_ray.runtime import serialization


class WorkerGroup(Handle):
    """Calls a method on all of them at once. It lasts as long as the runtimes do."""

    def __init__(self, gang: GangController, make: Callable[..., Any], *args: Any, name: str) -> None:
        self.gang = gang
        gang.run(serialization.spawn, gang.objects.register(self), make, args, {}, name=name)

    def run(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """For what may take long."""
        return self.gang.run(method, self, *args)

    def watched(self, method: Callable[..., Any], *args: Any) -> PendingCall:
        """For what takes about as long as a step, and is watched as one."""
        return self.gang.submit(method, self, *args, kind=Kind.STEP)
