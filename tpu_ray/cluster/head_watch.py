"""Notices the loss of Ray's head. Ray itself says nothing for a minute, and then ends the process from native code."""

import threading
import time
from collections.abc import Callable

import ray

from tpu_ray.cluster.connection import ray_answers
from tpu_ray.cluster.ray_internals import gcs_ping
from tpu_ray.core.errors import Cause, Diagnosis

_PAUSE_S = 1
_PING_S = 2
_MENTION_S = 4
# A head whose port is open may only be busy.
_PATIENCE_IF_OPEN = 4
_FIX = (
    "Look at the head's machine, and at gcs_server.out in its Ray log folder. Start the cluster again (on TPU VMs, "
    "`tpu-ray down` and `tpu-ray up`), and then the job. If the head is restarted for you, raise the timeout head_s."
)


class HeadWatch:
    """Pings the GCS from a thread of its own, which also calls `on_lost`."""

    def __init__(self, timeout_s: float, status: Callable[[str], None], on_lost: Callable[[Diagnosis], None]) -> None:
        self._timeout_s, self._status, self._on_lost = timeout_s, status, on_lost
        self._address, self._ping = ray.get_runtime_context().gcs_address, gcs_ping()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tpu-ray-head", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Waits for `on_lost`, if that has begun."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        silent_s, mentioned, reported = 0.0, False, False
        while not self._closed.wait(_PAUSE_S):
            began = time.monotonic()
            if (answered := self._ping(_PING_S)) is None:
                return
            if answered:
                if mentioned:
                    self._status("Ray's head answers again.")
                silent_s, mentioned, reported = 0, False, False
                continue
            limit_s = self._timeout_s * (_PATIENCE_IF_OPEN if ray_answers(self._address) else 1)
            # Time in which this process itself was held up is not the head's fault.
            silent_s += _PAUSE_S + min(time.monotonic() - began, 3 * _PING_S)
            summary = f"Ray's head (the GCS at {self._address}) has not answered for {silent_s:.0f} s"
            if silent_s >= limit_s and not reported:
                reported = True
                self._on_lost(Diagnosis(Cause.HOST_LOST, summary, _FIX, permanent=True))
            elif silent_s >= _MENTION_S and not mentioned:
                mentioned = True
                self._status(f"{summary}. It has {limit_s:g} s in all to come back.")
