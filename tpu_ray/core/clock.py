"""The time that the driver's decisions go by. Tests bring a clock of their own, so that a long wait takes none."""

import time
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class Clock:
    """Real time."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def get(self, queue: SimpleQueue[T], timeout_s: float) -> T | None:
        """The queue's next item, or None if it has none in time."""
        try:
            return queue.get(timeout=timeout_s)
        except Empty:
            return None
