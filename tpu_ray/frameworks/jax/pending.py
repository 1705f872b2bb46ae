"""What this host's devices have yet to do. JAX returns from a call long before they have done it."""

import re
import sys
import threading
import time
import traceback
from typing import Any

_BARRIER_FILE = re.compile(r"/multihost\w*\.py|/script_checkpoints\.py|/array_serialization/")
_MARKER_S, _POLL_S = 0.2, 0.005


class PendingWork:
    """Asking never waits for that work."""

    def __init__(self, emulated: bool) -> None:
        self._emulated = emulated
        self._markers: list[Any] = []

    def spans_hosts(self) -> bool | None:
        """None if it can't be told."""
        import jax

        pending = [array for array in jax.live_arrays() if not array.is_ready()]
        if not all(array.is_fully_addressable for array in pending):
            return True
        # pmap gives each host a local part of its result. A barrier has none, nor has a collective on the CPU at first.
        frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        in_barrier = any(_BARRIER_FILE.search(frame.f_code.co_filename) for frame, _ in frames)
        is_spread = any(len(array.sharding.device_set) > 1 for array in pending)
        return None if self._emulated or in_barrier or is_spread else False

    def has_queued_work(self) -> bool:
        """Its results may have been dropped. But a device works in order, so a tiny sum is done only after it."""
        import jax
        import numpy as np

        if self.spans_hosts():
            return True
        zeros = (jax.device_put(np.int32(0), device) for device in jax.local_devices())
        markers = self._markers = self._markers or [zero + zero for zero in zeros]
        deadline = time.monotonic() + _MARKER_S
        while not all(marker.is_ready() for marker in markers):
            if time.monotonic() > deadline:
                return True
            time.sleep(_POLL_S)
        self._markers = []
        return False
