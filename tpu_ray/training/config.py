"""How to train, whatever the workload, and which failures to rehearse."""

import os
import re
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting

KINDS = ("kill", "stall", "exception", "node_loss", "preemption")
_SHARDINGS = ("replicated", "fsdp")
_MINIMUMS = {
    "steps": 1,
    "batch_size": 1,
    "seed": 0,
    "checkpoint_every": 1,
    "checkpoint_keep": 1,
    "eval_batches": 0,
    "check_every": 1,
    "max_bad_steps": 0,
    "memory_every_s": 0,
    "max_failures": 0,
    "max_preemptions": 0,
    "max_without_progress": 1,
    "max_per_slice": 1,
    "backoff_s": 0,
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What `tpu_ray.train` takes. docs/training.md explains each field."""

    steps: int
    batch_size: int
    """Rows in the global batch."""
    seed: int = 0
    sharding: str = "replicated"
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int = 20
    checkpoint_keep: int = 3
    resume: bool = False
    resume_allow: Sequence[str] = ()
    output_dir: str | os.PathLike[str] | None = None
    """On the driver. It gets what the workload exports, and the weights of a run that keeps no checkpoints."""
    eval_batches: int = 4
    check_every: int = 100
    max_bad_steps: int = 0
    compile_cache: bool = True
    memory_every_s: float = 30
    max_failures: int = 10
    max_preemptions: int = 100
    max_without_progress: int = 3
    max_per_slice: int = 3
    backoff_s: float = 5
    fault: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            value, is_time = getattr(self, name), name.endswith("_s")
            if isinstance(value, bool) or not isinstance(value, Real if is_time else Integral):
                raise InputError(f"{setting(name)} must be a {'' if is_time else 'whole '}number, not {value!r}.")
            self._set(name, (float if is_time else int)(getattr(self, name)))  # JSON can't store NumPy's numbers.
            if not getattr(self, name) >= minimum:
                raise InputError(f"{setting(name)} must be at least {minimum}, but is {value}.")
        if self.seed >= 2**32:
            raise InputError(f"{setting('seed')} must be below 2**32.")
        if self.sharding not in _SHARDINGS:
            raise InputError(f"{setting('sharding')} must be one of {', '.join(_SHARDINGS)}, not {self.sharding!r}.")
        for name in ("resume", "compile_cache"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.resume and self.checkpoint_dir is None:
            raise InputError("resume=True continues from checkpoint_dir, so set that too.")
        if self.resume_allow and not self.resume:
            raise InputError("resume_allow says what a resume may change, so set resume too.")
        for name in ("resume_allow", "fault"):
            value = getattr(self, name)
            self._set(name, (value,) if isinstance(value, str) else tuple(value))
        for name in ("checkpoint_dir", "output_dir"):
            if getattr(self, name) is not None:
                self._set(name, os.fspath(getattr(self, name)))
        if "://" in str(self.output_dir):
            raise InputError(f"output_dir is a folder on the driver, so it can't be {self.output_dir}.")

    def faults(self, num_hosts: int) -> list["Fault"]:
        return [Fault.parse(text, num_hosts, self.steps) for text in self.fault]

    def require_even_batch(self, num_devices: int, slice_name: str) -> None:
        if self.batch_size % num_devices:
            below = self.batch_size // num_devices * num_devices
            raise InputError(
                f"{setting('batch_size')} is {self.batch_size}, which does not divide among the {num_devices} devices "
                f"of {slice_name}. Use {f'{below} or ' if below else ''}{below + num_devices}."
            )

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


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
