"""The driver's handle on the hosts' workers."""

from collections.abc import Callable
from typing import Any

from tpu_ray.gang.calls import Handle, Kind, PendingCall
from tpu_ray.gang.controller import GangController
from tpu_ray.runtime import serialization
from tpu_ray.runtime.context import on_first_host
from tpu_ray.training.config import TrainConfig
from tpu_ray.training.worker import TrainWorker
from tpu_ray.workload import Workload


class TrainWorkerGroup(Handle):
    def __init__(
        self, gang: GangController, make_workload: Callable[[], Workload], plan: TrainConfig, compiled: bytes | None
    ) -> None:
        self._gang = gang
        key = gang.objects.register(self)
        gang.run(serialization.spawn, key, TrainWorker, (make_workload, plan, compiled), {}, name="load the workload")

    def run(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """For what may take long."""
        return self._gang.run(method, self, *args)

    def run_on_first_host(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._gang.run(on_first_host, function, *args, name=function.__name__)[0]

    def watched(self, method: Callable[..., Any], *args: Any) -> PendingCall:
        """For what takes about as long as a step."""
        return self._gang.submit(method, self, *args, kind=Kind.STEP)
