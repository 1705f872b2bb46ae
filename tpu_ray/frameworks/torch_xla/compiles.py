"""Tells the watchdog when torch_xla compiles. It offers no callback, so its counters are watched from a thread."""

import threading
import time

import torch_xla.debug.metrics as metrics

from tpu_ray.core.messages import Phase
from tpu_ray.frameworks.protocol import Phases

_LOOK_EVERY_S = 0.1


def watch_compiles(phases: Phases) -> None:
    threading.Thread(target=_watch, args=(phases, *_counts()), name="tpu-ray-compiles", daemon=True).start()


def _counts() -> tuple[int, int]:
    """Compiles begun and ended. Small programs that fetch a sharded tensor count only as ended."""
    timings = metrics.metric_data("CompileTime")
    return metrics.counter_value("UncachedCompile") or 0, timings[0] if timings else 0


def _watch(phases: Phases, begun_before: int, ended_before: int) -> None:
    running = 0
    while True:
        time.sleep(_LOOK_EVERY_S)
        begun, ended = _counts()
        # A script may clear the counters, which makes the differences negative.
        new = max(begun - begun_before, 0)
        if new and not running:
            phases.enter(Phase.COMPILING)
        was_running, running = running + new, max(running + new - max(ended - ended_before, 0), 0)
        if was_running and not running:
            phases.leave(Phase.COMPILING)
        begun_before, ended_before = begun, ended
