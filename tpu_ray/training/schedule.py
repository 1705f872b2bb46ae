"""What is due between steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tpu_ray.gang.observer import Observer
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


class Rehearsal:
    """Has each fault strike once. Of two on one host and step, the second strikes when the step is run again."""

    def __init__(self, faults: list[Fault], observer: Observer, lose_host: Callable[[int], None]) -> None:
        self._faults, self._observer, self._lose_host = faults, observer, lose_host

    def pauses(self, step: int) -> list[int]:
        """A fault travels with the first call after a pause."""
        return [fault.step - 1 for fault in self._faults if fault.step > step + 1]

    def take(self, step: int) -> list[Fault]:
        """Those that the hosts are to bring about at this step."""
        faults = list({fault.host: fault for fault in reversed(self._faults) if fault.step == step}.values())
        for fault in reversed(faults):
            self._faults.remove(fault)
            self._observer.event("fault", kind=fault.kind, rank=fault.host, step=step)
            if fault.kind == "node_loss":
                self._lose_host(fault.host)
        return faults
