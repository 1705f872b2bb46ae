"""What is due between steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tpu_ray.core.clock import Clock
from tpu_ray.gang.controller import GangController
from tpu_ray.training.config import Fault


class Entry(Protocol):
    """Something that the loop does between steps. Each method takes the last step that has run."""

    def next_pause(self, step: int) -> int | None: ...

    def is_due(self, step: int) -> bool: ...

    def run(self, step: int) -> None: ...


@dataclass(frozen=True)
class Periodic:
    """An entry that is due once in every period of steps, and stays due until it has run."""

    every: int
    last_ran: Callable[[], int]
    action: Callable[[], object]

    def next_pause(self, step: int) -> int:
        return step + 1 if self.is_due(step) else (step // self.every + 1) * self.every

    def is_due(self, step: int) -> bool:
        return step // self.every > self.last_ran() // self.every

    def run(self, step: int) -> None:
        self.action()


class Timer:
    """Says when a time has passed, and stays so until it is started anew."""

    def __init__(self, seconds: float, clock: Clock) -> None:
        self._seconds, self._clock = seconds, clock
        self._started_at: float | None = None

    def start(self) -> None:
        self._started_at = self._clock.now()

    def has_run_out(self) -> bool:
        """It starts when it is first asked."""
        if self._started_at is None:
            self._started_at = self._clock.now()
        return self._clock.now() - self._started_at >= self._seconds


@dataclass(frozen=True)
class When:
    """An entry that is due at no step that is known ahead."""

    condition: Callable[[], bool]
    action: Callable[[], object]

    def next_pause(self, step: int) -> None:
        """The loop asks `is_due` after each call."""

    def is_due(self, step: int) -> bool:
        return self.condition()

    def run(self, step: int) -> None:
        self.action()


class Rehearsal:
    """Has each fault strike once. Of two on one host and step, the second strikes when the step is run again."""

    def __init__(self, faults: list[Fault], gang: GangController, lose_host: Callable[[int], None]) -> None:
        self._faults, self._gang, self._lose_host = faults, gang, lose_host

    def pauses(self, step: int) -> list[int]:
        """A fault travels with the first call after a pause."""
        return [fault.step - 1 for fault in self._faults if fault.step > step + 1]

    def take(self, step: int) -> list[Fault]:
        """Those that the hosts are to bring about at this step."""
        faults = list({fault.host: fault for fault in reversed(self._faults) if fault.step == step}.values())
        gang = self._gang
        for fault in reversed(faults):
            self._faults.remove(fault)
            if fault.host >= gang.num_hosts:
                gang.observer.status(f"No {fault.kind} is rehearsed at step {step}: there is now no host {fault.host}")
                continue
            gang.observer.event("fault", kind=fault.kind, rank=fault.host, step=step)
            if fault.kind == "node_loss":
                self._lose_host(fault.host)
            elif fault.kind == "slice_loss":
                gang.hosts.rehearse_loss(gang.hosts.slice_of(fault.host))
        return faults
