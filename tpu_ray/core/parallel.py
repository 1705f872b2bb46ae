"""Runs calls that may block past any time-out of their own, such as name look-ups."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")


def at_once(call: Callable[[Item], Result], items: Iterable[Item], timeout_s: float) -> dict[Item, Result]:
    """The results that are in by the deadline. Unlike an executor's threads, a late one does not hold up the exit."""
    results: dict[Item, Result] = {}

    def run(item: Item) -> None:
        results[item] = call(item)

    threads = [threading.Thread(target=run, args=(item,), name="tpu-ray-probe", daemon=True) for item in items]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return results.copy()
