"""What a runtime, its actor and the driver say to each other. Users' objects travel only as opaque bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from tpu_ray.diagnosis.evidence import Raised
from tpu_ray.diagnosis.finding import Diagnosis
from tpu_ray.diagnosis.memory import DeviceMemory


class Call(NamedTuple):
    """It travels as a plain tuple, as pickle is slow to look a class up."""

    number: int
    parcels: list[bytes]
    """First the function with the arguments that all hosts share; then this host's own, and ObjectRefs' values."""
    code: dict[str, bytes]
    """The user's local files that the host does not have yet."""
    released: list[int]
    """Spawned objects that the driver has let go of."""


class Reply(NamedTuple):
    """It travels as a plain tuple too, and is the only message from a runtime that does."""

    number: int
    outcome: bytes | Raised


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Reported:
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class MemoryRead:
    readings: list[DeviceMemory]


@dataclass(frozen=True)
class Warned:
    diagnosis: Diagnosis


@dataclass(frozen=True)
class GaveUp:
    """A part of the running call has raised, and the call itself may never return to say so."""

    raised: Raised


@dataclass(frozen=True)
class Notice:
    """A preemption is coming."""

    reason: str
    takes_host: bool
