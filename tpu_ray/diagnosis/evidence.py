"""What a running host can tell about itself."""

from dataclasses import dataclass
from enum import StrEnum

from tpu_ray.diagnosis.finding import Diagnosis


class Phase(StrEnum):
    IMPORTING = "importing"
    JOINING = "waiting for its peers"
    FINDING_DEVICES = "starting its devices"
    COMPILING = "compiling"
    SAVING = "saving"
    LOADING = "loading"


@dataclass(frozen=True)
class NewInputs:
    """A host is holding a step back, because its batch has other shapes than the step's program takes."""

    step: int
    before: str
    now: str


@dataclass(frozen=True)
class Progress:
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
    isolated: bool = False
    """Its runtime has no peers, so it is in no collective with them."""


@dataclass(frozen=True)
class Stack:
    frames: tuple[str, ...] = ()
    """Of the main thread, innermost last. Empty if it could not be read."""
    source_line: str = ""
    stopped: bool = False
    on_lock: bool = False
    """The kernel has the main thread waiting for another thread, as a collective would."""


@dataclass(frozen=True)
class HostView:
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


Trouble = Raised | Exited | Unreachable
