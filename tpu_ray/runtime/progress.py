"""Tells the actor how far this runtime has got, ahead of time: once stuck, it could not."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.messages import GaveUp, NewInputs, Phase, Progress, Raised, Warned

Send = Callable[[Progress | Warned | GaveUp], None]
Show = Callable[[dict[str, Any]], None]

_STEPS_REMEMBERED = 20


class ProgressReporter:
    """Keeps a runtime's `Progress`, and shows each change to its actor."""

    def __init__(self, send: Send, show: Show | None = None, *, isolated: bool = False) -> None:
        """`show` gets the fields of the latest `Progress`. By default that is sent like the rest."""
        self._send = send
        self._show = show or (lambda fields: send(Progress(**fields)))
        self._lock = threading.RLock()
        # They change twice a step, and a dict is much quicker to change and to pickle than a dataclass.
        self._fields: dict[str, Any] = {"isolated": isolated}
        self._phases: list[Phase] = []
        self._phases_this_step: set[Phase] = set()
        self._last_finish: float | None = None
        self._step_times_s: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._compiled: deque[bool] = deque(maxlen=_STEPS_REMEMBERED)

    def dispatched(self, step: int) -> None:
        self._update(dispatched=step)

    def finished(self, step: int, **changes: Any) -> None:
        with self._lock:
            now = time.monotonic()
            if self._last_finish is not None:
                self._compiled.append(Phase.COMPILING in self._phases_this_step)
                if not self._phases_this_step:
                    self._step_times_s.append(now - self._last_finish)
            self._last_finish = now
            self._phases_this_step.clear()
            longest_s = max(self._step_times_s, default=None)
            self._update(finished=step, longest_step_s=longest_s, recompiles=sum(self._compiled), **changes)

    def end(self) -> None:
        self._update(reported_in=None, ended=True)

    def show_child_ended(self, ended: bool) -> None:
        self._update(child_ended=ended)

    def show_fork(self) -> None:
        self._update(has_forked=True)

    def hold(self, inputs: NewInputs | None) -> None:
        self._update(new_inputs=inputs)

    def enter(self, phase: Phase) -> None:
        with self._lock:
            self._phases.append(phase)
            self._show_phase()

    def leave(self, phase: Phase) -> None:
        with self._lock:
            if phase in self._phases:
                self._phases.remove(phase)
            self._phases_this_step.add(phase)
            self._show_phase()

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        self.enter(phase)
        try:
            yield
        finally:
            self.leave(phase)

    def warn(self, diagnosis: Diagnosis) -> None:
        self._send(Warned(diagnosis))

    def give_up(self, raised: Raised) -> None:
        self._send(GaveUp(raised))

    def announce(self) -> None:
        self._show(self._fields)

    def _show_phase(self) -> None:
        if (phase := next(iter(self._phases), None)) != self._fields.get("phase"):
            self._update(phase=phase)

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._fields = self._fields | changes
            self.announce()
