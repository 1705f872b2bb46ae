"""Lets jobs that are all under way take turns on the machine, while the others are frozen.

Whole runs, one after the other, can't resolve a few percent on a machine whose speed drifts.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from benchmarks.jobs import Events


@dataclass
class Contender:
    runtimes: list[psutil.Process]
    events: Events
    helpers: dict[str, list[psutil.Process]] = field(default_factory=dict)
    """Each comes before those that it watches, and so never finds them frozen."""
    _spent_s: Counter[str] = field(default_factory=Counter)
    _timed_s: float = 0.0

    def freeze(self) -> None:
        for process in self._processes():
            process.suspend()

    @contextmanager
    def frozen(self) -> Iterator["Contender"]:
        self.freeze()
        try:
            yield self
        finally:
            self._thaw()

    def take_turn(self, settle_s: float, timed_s: float) -> float:
        """Gives the steps per second, once the job has caught up on what fell due while it was frozen."""
        self._thaw()
        time.sleep(settle_s)
        first, before, began = self.events.named("step")[-1], self._cpu_s(), time.monotonic()
        time.sleep(timed_s)
        self.freeze()
        self._timed_s += time.monotonic() - began
        self._spent_s.update(self._cpu_s() - before)
        last = self.events.named("step")[-1]
        return (last["step"] - first["step"]) / (last["time"] - first["time"])

    def shares(self) -> str:
        """Of the machine's CPU time."""
        available_s = self._timed_s * len(os.sched_getaffinity(0))
        return ", ".join(f"{part} {seconds / available_s:.1%}" for part, seconds in self._spent_s.items())

    def _cpu_s(self) -> Counter[str]:
        def total_s(processes: list[psutil.Process]) -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        mains = [thread for process in self.runtimes for thread in process.threads() if thread.id == process.pid]
        loops_s = sum(thread.user_time + thread.system_time for thread in mains)
        helping = {name: total_s(processes) for name, processes in self.helpers.items()}
        return Counter({"XLA's threads": total_s(self.runtimes) - loops_s, "Python loops": loops_s, **helping})

    def _processes(self) -> list[psutil.Process]:
        return [process for processes in (*self.helpers.values(), self.runtimes) for process in processes]

    def _thaw(self) -> None:
        for process in self._processes()[::-1]:
            process.resume()
