"""What the trials saw. Lists are by rank."""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tpu_ray.core.errors import Diagnosis
from tpu_ray.diagnosis.facts import Holder, HostFacts
from tpu_ray.diagnosis.memory_report import MemoryReport
from tpu_ray.slices.inventory import TpuNode
from tpu_ray.slices.shape import SliceShape

UNKNOWN_FLAG = "tpu_ray_no_such_flag"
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
class OnMesh:
    """One host's result of the same steps on a mesh with a tensor axis."""

    trained: Trained
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """One host's result of a Pallas kernel whose source lies in that host's own folder."""

    is_right: bool
    fingerprint: str


@dataclass(frozen=True)
class Waiting:
    """What the hosts that waited in a collective for the last one looked like, and what came of it."""

    seen_waiting: list[bool]
    cpu_shares: list[float]
    sums: list[int]


@dataclass(frozen=True)
class Stored:
    """What came back from a bucket."""

    saved: list[dict[str, int]]
    restored: list[dict[str, int]]
    file_is_whole: bool
    """One that was written twice has its second content, and is listed with that size."""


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
    bucket: str | None = None
    """A gs:// folder below which the trials may write."""
    exit_s: float = 0
    started: Trial[list[RuntimeFacts]] = None
    sums: Trial[list[int]] = None
    holders: Trial[list[list[Holder]]] = None
    listening: Trial[list[list[int]]] = None
    memory: Trial[MemoryReport] = None
    metrics: Trial[list[list[tuple[int | None, int | None]] | None]] = None
    """None for a host without tpu-info."""
    trained: Trial[list[Trained]] = None
    summed_apart: Trial[list[list[str]]] = None
    """Under torch_xla: the types for which the devices and the host found different checksums."""
    on_mesh: Trial[list[OnMesh]] = None
    scratch: Trial[list[dict[str, int]]] = None
    """What a device says of its memory while it has a program with temporaries."""
    kernel: Trial[list[Kernel]] = None
    traced: Trial[list[bool]] = None
    """Whether the trace has a TPU's timeline."""
    waiting: Trial[Waiting] = None
    stored: Trial[Stored] = None
    death: Trial[Death] = None
    release: Trial[Release] = None
    sums_after_restart: Trial[list[int]] = None
    trained_after_restart: Trial[list[Trained]] = None
    from_snapshot: Trial[list[dict[str, int]]] = None
    exit: Trial[Release] = None
    handled_sigterm: Trial[list[bool]] = None
    unknown_flag: Trial[list[int]] = None
    """It is meant to fail."""
    resized: Trial[list[list[int]]] = None
    """The sums with one slice fewer, and then with all again."""
    isolated: Trial[list[RuntimeFacts]] = None
