"""How to train, whatever the workload."""

import os
import re
import signal
import threading
from dataclasses import dataclass, field

from tpu_ray.core.errors import InputError
from tpu_ray.gang.policies import RetryPolicy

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


@dataclass(frozen=True)
class TrainConfig:
    steps: int
    seed: int
    batch_size: int
    sharded: bool
    eval_batches: int
    check_every: int
    memory_every_s: float
    compile_cache: str | None = None
    """A folder on the driver."""
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    max_bad_steps: int = 0
    """How many steps in a row may have a loss that is not finite."""
    faults: tuple[Fault, ...] = ()
