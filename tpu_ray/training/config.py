"""How to train, whatever the workload, and which failures to rehearse."""

import os
import re
import signal
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting
from tpu_ray.slices.layout import Layout, checked_mesh
from tpu_ray.slices.shape import SliceShape

KINDS = ("kill", "stall", "exception", "node_loss", "slice_loss", "preemption")
_SHARDINGS = ("replicated", "fsdp")
_OPTIONAL = ("eval_every", "profile_start")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}
_MINIMUMS = {
    "steps": 1,
    "batch_size": 1,
    "seed": 0,
    "checkpoint_keep": 1,
    "eval_batches": 0,
    "eval_every": 1,
    "prefetch": 0,
    "profile_start": 1,
    "profile_steps": 1,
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
    mesh: Mapping[str, int] | None = field(default=None, hash=False)
    """The sizes of the axes within a slice. If it is set, `sharding` is not used."""
    init_from: str | os.PathLike[str] | None = None
    prefetch: int = 32
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | str = 20
    """Steps, or a time such as "15m"."""
    checkpoint_keep: int = 3
    resume: bool = False
    resume_allow: Sequence[str] = ()
    output_dir: str | os.PathLike[str] | None = None
    """On the driver. It gets what the workload exports, and the weights of a run that keeps no checkpoints."""
    eval_batches: int = 4
    eval_every: int | None = None
    profile_start: int | None = None
    profile_steps: int = 3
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
    snapshot_every: int | str = "auto"
    """Steps between copies of the state in the hosts' memory, "auto" or "off"."""

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            value, is_time = getattr(self, name), name.endswith("_s")
            if value is None and name in _OPTIONAL:
                continue
            if isinstance(value, bool) or not isinstance(value, Real if is_time else Integral):
                raise InputError(f"{setting(name)} must be a {'' if is_time else 'whole '}number, not {value!r}.")
            self._set(name, (float if is_time else int)(getattr(self, name)))  # JSON can't store NumPy's numbers.
            if not getattr(self, name) >= minimum:
                raise InputError(f"{setting(name)} must be at least {minimum}, but is {value}.")
        self._check_periods()
        if self.seed >= 2**32:
            raise InputError(f"{setting('seed')} must be below 2**32.")
        if self.sharding not in _SHARDINGS:
            raise InputError(f"{setting('sharding')} must be one of {', '.join(_SHARDINGS)}, not {self.sharding!r}.")
        if self.mesh is not None:
            self._set("mesh", checked_mesh(self.mesh))
        if self.eval_every and not self.eval_batches:
            raise InputError(f"{setting('eval_every')} needs {setting('eval_batches')} to be at least 1.")
        if self.profile_start and self.profile_start > self.steps:
            raise InputError(f"{setting('profile_start')} is {self.profile_start}, after the last step, {self.steps}.")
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
        for name in ("checkpoint_dir", "output_dir", "init_from"):
            if getattr(self, name) is not None:
                self._set(name, os.fspath(getattr(self, name)))
        if "://" in str(self.output_dir):
            raise InputError(f"output_dir is a folder on the driver, so it can't be {self.output_dir}.")

    def faults(self, num_hosts: int) -> list["Fault"]:
        return [Fault.parse(text, num_hosts, self.steps) for text in self.fault]

    @property
    def checkpoint_every_s(self) -> float | None:
        """None if it is a number of steps."""
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)", str(self.checkpoint_every))
        return float(match[1]) * _SECONDS[match[2]] if match else None

    @property
    def profile_window(self) -> range:
        first = self.profile_start
        return range(first, min(first + self.profile_steps, self.steps + 1)) if first else range(0)

    def row_parts(self, shape: SliceShape, num_slices: int) -> int:
        return Layout.of(self.mesh, False, shape.devices, num_slices).row_parts

    def layout(self, shape: SliceShape, num_slices: int) -> Layout:
        """Raises unless the mesh suits the slice, and the batch the mesh."""
        layout = Layout.of(self.mesh, self.sharding == "fsdp", shape.devices, num_slices)
        layout.require_even_batch(self.batch_size, shape.name)
        return layout

    def _check_periods(self) -> None:
        if self.snapshot_every is False:  # As YAML reads `off`.
            self._set("snapshot_every", "off")
        others = {
            "checkpoint_every": (self.checkpoint_every_s, "or a time such as 90s, 15m or 2h"),
            "snapshot_every": (self.snapshot_every in ("auto", "off"), "auto or off"),
        }
        for name, (is_other, wording) in others.items():
            if isinstance(value := getattr(self, name), Integral) and not isinstance(value, bool):
                self._set(name, int(value))
                if int(value) < 1:
                    raise InputError(f"{setting(name)} must be at least 1, but is {value}.")
            elif not is_other:
                raise InputError(f"{setting(name)} must be a whole number of steps, {wording}, not {value!r}.")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Fault:
    """Strikes once, on one host, just before that host takes the step's batch."""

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
        """In the runtime. The loss of a node or a slice can only come from outside."""
        match self.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "preemption":
                os.kill(os.getpid(), signal.SIGTERM)
            case "stall":
                threading.Event().wait()
            case "exception":
                raise RuntimeError(f"a rehearsed exception at step {self.step}")
