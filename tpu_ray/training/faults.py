"""Failures on purpose, for rehearsal."""

import os
import re
import signal
import threading
from dataclasses import dataclass

from tpu_ray.errors import InputError

KINDS = ("kill", "stall", "exception", "node_loss", "preemption")


@dataclass(frozen=True)
class Fault:
    """Strikes once, on one host, just before that host loads the step's batch."""

    kind: str
    host: int
    step: int

    @classmethod
    def parse(cls, text: str, num_hosts: int, steps: int) -> "Fault":
        match = re.fullmatch(r"(\w+):host(\d+):step(\d+)", text)
        if not match or match[1] not in KINDS:
            raise InputError(f"{text!r} is not a fault. Write one as kill:host2:step10. The kinds: {', '.join(KINDS)}.")
        fault = cls(match[1], int(match[2]), int(match[3]))
        if fault.host >= num_hosts or not 1 <= fault.step <= steps:
            raise InputError(f"{text} would never strike: hosts are 0 to {num_hosts - 1}, and steps 1 to {steps}.")
        return fault

    def strike(self) -> None:
        """In the runtime. A node's loss can only come from outside."""
        match self.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "preemption":
                os.kill(os.getpid(), signal.SIGTERM)
            case "stall":
                threading.Event().wait()
            case "exception":
                raise RuntimeError(f"a rehearsed exception at step {self.step}")
