"""The driver's handle on the hosts' trainers."""

from collections.abc import Callable
from typing import Any

from tpu_ray.gang.calls import Handle, Kind, PendingCall
from tpu_ray.gang.controller import Crew
from tpu_ray.runtime import serialization
from tpu_ray.training.config import TrainingPlan
from tpu_ray.training.worker import Trainer
from tpu_ray.workload import Workload


class Trainers(Handle):
    def __init__(
        self, crew: Crew, make_workload: Callable[[], Workload], plan: TrainingPlan, compiled: bytes | None
    ) -> None:
        self._crew = crew
        key = crew.objects.register(self)
        crew.run(serialization.spawn, key, Trainer, (make_workload, plan, compiled), {}, name="load the workload")

    def run(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """For what may take long."""
        return self._crew.run(method, self, *args)

    def watched(self, method: Callable[..., Any], *args: Any) -> PendingCall:
        """For what takes about as long as a step."""
        return self._crew.submit(method, self, *args, kind=Kind.STEP)
