"""What a runtime, its actor and the driver say to each other. Users' objects travel only as opaque bytes."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from tpu_ray.core.errors import Diagnosis


@dataclass(frozen=True)
class Devices:
    """What a started runtime sees."""

    platform: str
    process_index: int
    process_count: int
    local_count: int
    global_count: int


@dataclass(frozen=True)
class DeviceMemory:
    """None is a reading that can't be had."""

    rank: int
    device: str
    bytes_used: int | None
    bytes_limit: int | None
    peak_bytes: int | None
    emulated: bool
    bytes_reserved: int | None = None
    """The part of `bytes_used` that is set aside as scratch for programs."""


@dataclass(frozen=True)
class HostMemory:
    """A reading of a host's RAM."""

    bytes_used: int
    bytes_limit: int

    @property
    def bytes_available(self) -> int:
        return max(0, self.bytes_limit - self.bytes_used)


class Phase(StrEnum):
    """What a runtime is doing when it is not stepping. The watchdog allows these longer."""

    IMPORTING = "importing"
    JOINING = "waiting for its peers"
    FINDING_DEVICES = "starting its devices"
    COMPILING = "compiling"
    SAVING = "saving"
    LOADING = "loading"
    CHECKING = "checking its state"


@dataclass(frozen=True)
class NewInputs:
    """A host is holding a step back, because its batch has other shapes than the step's program takes."""

    step: int
    before: str
    now: str


@dataclass(frozen=True)
class Progress:
    """How far a runtime has got, as the watchdog sees it."""

    dispatched: int | None = None
    finished: int | None = None
    phase: Phase | None = None
    longest_step_s: float | None = None
    """Of the recent steps in which nothing was compiled, saved or loaded."""
    recompiles: int = 0
    """How many of the recent steps compiled something."""
    reported_in: int | None = None
    """The number of the call that last used `report`."""
    new_inputs: NewInputs | None = None
    ended: bool = False
    """Its script has ended, though its process may be waiting for the others to exit."""
    child_ended: bool = False
    """One of the processes that it has launched for its chips has returned."""
    has_forked: bool = False
    """After its devices had started."""
    isolated: bool = False
    """Its runtime has no peers, so it is in no collective with them."""


@dataclass(frozen=True)
class Inside:
    """What a runtime says of itself. The defaults stand for no answer."""

    expects_sigterm: bool = True
    process_index: int | None = None
    awaits_peers: bool | None = None
    """Whether work that spans hosts is pending on its devices, if the framework can tell."""


class Thread(NamedTuple):
    """Where a thread of a child process is, in the terms of `Stack`."""

    frames: tuple[str, ...]
    source_line: str = ""


@dataclass(frozen=True)
class Stack:
    """Where a runtime is, read from outside it."""

    frames: tuple[str, ...] = ()
    """Of the main thread, or of a busy batch loader, innermost last. Empty if it could not be read."""
    source_line: str = ""
    stopped: bool = False
    on_lock: bool = False
    """The kernel has the main thread waiting for another thread, as a collective would."""
    children: tuple[Thread, ...] = ()
    """Its child processes' threads that run the user's code, without repeats."""
    cpu_s: float = 0
    """So far, with its children. It grows while they work, and hardly while they wait."""
    inside: Inside = Inside()


@dataclass(frozen=True)
class HostView:
    """One host at the moment of an alarm."""

    rank: int
    progress: Progress
    stack: Stack | None
    """None if the host's actor did not answer."""
    idle: bool = False
    """It has returned from every call."""


@dataclass(frozen=True)
class Raised:
    """The runtime is alive, and its call raised."""

    message: str
    traceback: str
    diagnosis: Diagnosis | None = None
    """Where our own code raised, and knows the cause."""


@dataclass(frozen=True)
class Exited:
    """The runtime's process has ended."""

    code: int
    """Negative for a signal."""
    last_output: str = ""
    out_of_memory: bool = False


@dataclass(frozen=True)
class Unreachable:
    """The host's actor is dead or silent."""

    reason: str
    node_answers: bool
    preempted: bool = False


HostFailure = Raised | Exited | Unreachable


EXIT = "exit"
"""In place of a call, it asks a runtime to end."""


class Call(NamedTuple):
    """It travels as a plain tuple, as pickle is slow to look a class up."""

    number: int
    payloads: list[bytes]
    """First the function with the arguments that all hosts share; then this host's own, and ObjectRefs' values."""
    released: list[int]
    """Spawned objects that the driver has let go of."""


class Reply(NamedTuple):
    """It travels as a plain tuple too, and is the only message from a runtime that does."""

    number: int
    outcome: bytes | Raised


@dataclass(frozen=True)
class Started:
    """The runtime's process exists."""

    pid: int


@dataclass(frozen=True)
class Reported:
    """User code has called `report`."""

    step: int
    metrics: dict[str, float]
    at_s: float = 0
    """By its host's monotonic clock."""


@dataclass(frozen=True)
class ParamsLogged:
    """User code has called `log_params`."""

    params: dict[str, Any]


@dataclass(frozen=True)
class MemoryRead:
    """A runtime has read its devices' memory without being asked."""

    readings: list[DeviceMemory]


@dataclass(frozen=True)
class Warned:
    """A runtime has a warning for the user."""

    diagnosis: Diagnosis


@dataclass(frozen=True)
class GaveUp:
    """A part of the running call has raised, and the call itself may never return to say so."""

    raised: Raised


@dataclass(frozen=True)
class PreemptionNotice:
    """A preemption is coming."""

    reason: str
    takes_host: bool


@dataclass(frozen=True)
class MaintenanceNotice:
    """The cloud will take the host, perhaps only in an hour."""

    reason: str | None
    """None once it has been called off."""


@dataclass(frozen=True)
class StateCheck:
    """One host's look at the training state."""

    checksums: dict[str, int]
    non_finite: frozenset[str]
    """The arrays with NaN or infinity in them."""
