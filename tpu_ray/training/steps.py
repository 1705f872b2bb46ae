"""Takes in the hosts' reports of finished steps: compares them, and turns them into events."""

import math
import time
from collections import deque
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from tpu_ray.core.errors import Diagnosis, GangError, Severity
from tpu_ray.diagnosis.agreement import diagnose_losses
from tpu_ray.diagnosis.divergence import diverged_loss
from tpu_ray.diagnosis.pace import STEPS_COMPARED, diagnose_slow_host
from tpu_ray.gang.controller import GangController
from tpu_ray.training.goodput import Goodput
from tpu_ray.training.worker import FinishedStep


class StepLog:
    def __init__(self, gang: GangController, goodput: Goodput) -> None:
        self.furthest = self.count = 0
        self.last_finite = 0
        """The latest step whose loss was finite."""
        self.loss: float | None = None
        self._gang = gang
        self._goodput = goodput
        self._recent: deque[tuple[FinishedStep, ...]] = deque(maxlen=STEPS_COMPARED)
        self._warned: set[str] = set()

    @property
    def step_s(self) -> float | None:
        return fmean(hosts[0].duration_s for hosts in self._recent) if self._recent else None

    def add(self, by_host: tuple[FinishedStep, ...]) -> dict[str, Any]:
        """Returns the fields of the step's event."""
        lead = by_host[0]
        losses = [host.metrics["loss"] for host in by_host]
        if "state" not in self._gang.spec.skip_checks and (finding := diagnose_losses(lead.step, losses)):
            raise GangError(finding)
        self._goodput.book("training" if lead.step > self.furthest else "repeated")
        self.furthest, self.loss = max(self.furthest, lead.step), losses[0]
        if math.isfinite(losses[0]):
            self.last_finite = lead.step
        metrics = {f"train/{name}": value for name, value in lead.metrics.items() if name != "tokens"}
        metrics["train/step_time_s"] = lead.duration_s
        if "tokens" in lead.metrics:
            metrics["train/tokens_per_s"] = lead.metrics["tokens"] / lead.duration_s
        entry = {"step": lead.step, "metrics": metrics, "time": time.time()}
        self._gang.observer.event("step", **entry)
        self._recent.append(by_host)
        self.count += 1
        self._warn_if_slow(lead.step)
        return entry

    def bad_steps(self, step: int) -> int:
        """How many steps in a row, up to this one, had a loss that is not finite."""
        return 0 if "finite" in self._gang.spec.skip_checks else step - self.last_finite

    def require_finite(self, step: int, max_bad_steps: int) -> None:
        if self.loss is not None and step != self.last_finite:
            found = diverged_loss(step, self.loss, step - self.last_finite)
            if self.bad_steps(step) > max_bad_steps:
                raise GangError(found)
            fix = "Nothing, if the workload skips such steps. Otherwise lower the learning rate, and check the data."
            self._once("loss", replace(found, fix=fix, severity=Severity.WARNING))

    def _warn_if_slow(self, step: int) -> None:
        if step % STEPS_COMPARED == 0 and len(self._recent) == STEPS_COMPARED:
            own_work_s = [[finished.own_work_s for finished in host] for host in zip(*self._recent, strict=True)]
            if slow := diagnose_slow_host(own_work_s, median(hosts[0].duration_s for hosts in self._recent)):
                self._once("slow", slow)

    def _once(self, topic: str, warning: Diagnosis) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._gang.observer.warning(warning)
