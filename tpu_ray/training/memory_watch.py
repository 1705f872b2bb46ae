"""Readings taken during training. They ride along with steps, so they cost no call of their own."""

import math
import time
from collections import deque

from tpu_ray.core.messages import DeviceMemory
from tpu_ray.diagnosis.memory import READINGS_FOR_GROWTH, diagnose_growth, diagnose_imbalance
from tpu_ray.diagnosis.memory_report import memory_metrics
from tpu_ray.gang.observer import Observer


class MemoryWatch:
    """Decides when to read memory, and warns of imbalance and growth."""

    def __init__(self, observer: Observer, every_s: float) -> None:
        self.history: deque[list[DeviceMemory]] = deque(maxlen=READINGS_FOR_GROWTH)
        self._observer = observer
        self._every_s = every_s
        self._asked_at = -math.inf
        self._warned: set[str] = set()

    def is_due(self, step: int) -> bool:
        # Only once steps have run does a reading show what they take.
        if step < 3 or time.monotonic() - self._asked_at < self._every_s:
            return False
        self._asked_at = time.monotonic()
        return True

    def add(self, step: int, readings: list[DeviceMemory]) -> None:
        if self.history and len(self.history[-1]) != len(readings):  # The gang has changed its size.
            self.history.clear()
        self.history.append(readings)
        self._observer.memory(readings)
        self._observer.event("memory", step=step, metrics=memory_metrics(readings))
        for topic, finding in (("imbalance", diagnose_imbalance(readings)), ("growth", diagnose_growth(self.history))):
            if finding and topic not in self._warned:
                self._warned.add(topic)
                self._observer.warning(finding)
