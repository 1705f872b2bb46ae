"""Reads the devices now and then while code reports its steps, since a running call takes no other."""

import time
from contextlib import suppress

from tpu_ray.frameworks.protocol import Framework
from tpu_ray.runtime.channel import Sender
from tpu_ray.runtime.messages import MemoryRead

_EVERY_S = 10
# Slow readings come more rarely, so that they take no more than 1% of the time.
_PAUSE_PER_WORK = 100


class MemoryMeter:
    def __init__(self) -> None:
        self._due_at = 0.0

    def read_if_due(self, framework: Framework, channel: Sender) -> None:
        began = time.monotonic()
        # To start the devices takes every host, and is for the user's code to do.
        if began < self._due_at or not framework.has_started_devices():
            return
        self._due_at = began + _EVERY_S
        with suppress(Exception):  # Nobody asked for this reading, so it must not end a job.
            channel.send(MemoryRead(framework.device_memory()))
        self._due_at = began + max(_EVERY_S, _PAUSE_PER_WORK * (time.monotonic() - began))
