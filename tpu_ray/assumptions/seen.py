"""What the trials saw. Lists are by rank."""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tpu_ray.core.errors import Diagnosis
from tpu_ray.diagnosis.facts import Holder, HostFacts
from tpu_ray.diagnosis.memory_report import MemoryReport
from tpu_ray.slices.inventory import TpuNode
from tpu_ray.slices.shape import SliceShape

T = TypeVar("T")
Trial: TypeAlias = T | Diagnosis | None
"""Its result, or how it failed, or None if it was not reached."""


@dataclass(frozen=True)
class RuntimeFacts:
    """What a started runtime sees of the slice."""

    pid: int
    process_index: int
    device_ids: list[int]
    global_devices: int
    slice_indices: list[int]
    """Of this host's devices, where the framework tells."""


@dataclass(frozen=True)
class Trained:
    """One host's result of a few training steps."""

    loss: float
    checksums: dict[str, int]


@dataclass(frozen=True)
class Death:
    """Which runtime was killed on purpose, and what tpu_ray said of it."""

    victim: int
    diagnosis: Diagnosis | None
    """None if the call went on without the victim."""


@dataclass(frozen=True)
class Release:
    """Who still held the chips after the runtimes had ended, and how long the wait took."""

    holders: list[list[Holder]]
    seconds: float


@dataclass
class Seen:
    """All that the trials have observed, which is what the judgements read."""

    shape: SliceShape
    num_slices: int
    framework: str | None
    emulated: bool
    nodes: list[TpuNode]
    facts: list[HostFacts]
    pci_ids: list[list[str]]
    notices: list[dict[str, str] | None]
    """None where there is no metadata server."""
    network: list[Diagnosis] | None
    """None if the check was skipped."""
    started: Trial[list[RuntimeFacts]] = None
    sums: Trial[list[int]] = None
    holders: Trial[list[list[Holder]]] = None
    listening: Trial[list[list[int]]] = None
    memory: Trial[MemoryReport] = None
    metrics: Trial[list[list[tuple[int | None, int | None]] | None]] = None
    """None for a host without tpu-info."""
    trained: Trial[list[Trained]] = None
    death: Trial[Death] = None
    release: Trial[Release] = None
    sums_after_restart: Trial[list[int]] = None
    trained_after_restart: Trial[list[Trained]] = None
    isolated: Trial[list[RuntimeFacts]] = None
