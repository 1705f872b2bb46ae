"""What tpu_ray needs from a framework."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.messages import DeviceMemory, Devices, Phase, Raised
from tpu_ray.slices.layout import Layout, PlacedArray
from tpu_ray.slices.shape import SliceShape

if TYPE_CHECKING:
    import numpy as np

    from tpu_ray.frameworks.stored import StoredArrays
    from tpu_ray.workload import Workload

ImportHook = Callable[[str, Callable[[ModuleType], None]], None]
Box = tuple[tuple[int, int], ...]
"""Where a part starts and stops, in each dimension."""


@dataclass(frozen=True)
class RuntimeConfig:
    """All that one start of one runtime depends on."""

    rank: int
    num_hosts: int
    shape: SliceShape
    framework: str | None
    emulated: bool
    address: str
    process_id: int
    """The id to offer the framework. Number 0 serves the coordinator."""
    coordinator: tuple[str, int]
    user_variables: frozenset[str]
    """Set by the user, and so not ours to change."""
    fresh_variables: Mapping[str, str]
    """Those that say which hosts libtpu is to meet. They are set before any import, and again at each start."""
    preload: tuple[str, ...]
    """Imported ahead of time. None of them may touch a device."""
    for_script: bool
    check_devices: bool = True
    check_storage: bool = True
    isolated: bool = False
    """The runtime has this host's chips alone, and meets no other."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """How the driver's messages spell settings."""

    def set_variables(self, variables: Mapping[str, str]) -> None:
        os.environ.update({name: value for name, value in variables.items() if name not in self.user_variables})


class SaveFailedElsewhere(RuntimeError):
    """Another host could not write its part of a checkpoint, and raises the real error."""


@dataclass(frozen=True)
class Pieces:
    """One host's parts of an array."""

    shape: tuple[int, ...]
    parts: list[tuple[tuple[slice, ...], Any]]
    """Where each NumPy array goes in the whole."""


class Shard(NamedTuple):
    """The part of an array that a device holds."""

    name: str
    box: Box
    itemsize: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class TakenWeights:
    """The arrays that came from another run, by their names in `checksums`."""

    names: list[str]
    unchanged: list[str]
    """Those that kept their type, and so their checksums."""


class Phases(Protocol):
    """How a framework tells the watchdog what it is doing."""

    def enter(self, phase: Phase) -> None: ...

    def leave(self, phase: Phase) -> None: ...

    def phase(self, phase: Phase) -> AbstractContextManager[None]: ...

    def warn(self, diagnosis: Diagnosis) -> None: ...

    def give_up(self, raised: Raised) -> None: ...

    def end(self) -> None: ...


class Engine(Protocol):
    """A workload and its state on this host's devices. `kind` is "step" or "evaluate"."""

    rows: tuple[int, ...]
    """The positions in the global batch that this host's devices own."""

    @property
    def state(self) -> Any:
        """As it lies on the devices."""

    def placed_arrays(self) -> list[PlacedArray]:
        """Raises an InputError if a spec can't work."""

    def constant_bytes(self) -> int:
        """Of the ready-made arrays that `init` would build into its program."""

    def program(self, kind: str, batch: Any) -> str:
        """The text of what would run on this batch. Hosts compare it before anything runs."""

    def cache_key(self, kind: str, batch: Any) -> str | None:
        """Equal keys mean that `compile` would give the same, also in another run. None if it can't be cached."""

    def compile(self, kind: str, batch: Any, cached: bytes | None = None) -> int | None:
        """Returns the bytes that it needs on each device, if they are known."""

    def cache_entry(self) -> bytes | None:
        """What the last `compile` built, for a later run's `cached`. None if it built nothing."""

    def has_compiled(self, kind: str, batch: Any) -> bool: ...

    def export_compiled(self) -> bytes:
        """What `import_compiled` needs, on any host, to compile nothing."""

    def import_compiled(self, exported: bytes) -> None: ...

    def initialize(self) -> None: ...

    def warm_start(self) -> bool:
        """After `initialize`: runs the workload's `warm_start`. False if it has none."""

    def take_weights(self, stored: "StoredArrays") -> TakenWeights:
        """After `initialize`: replaces the weights, and leaves the optimizer's state, counters and keys."""

    def dispatch(self, kind: str, batch: Any) -> Callable[[], dict[str, float]]:
        """Starts the work, and returns what waits for its metrics."""

    def checksums(self) -> dict[str, int]:
        """Of each array in the state, whatever its sharding. A replicated array's is of this host's own copy."""

    def non_finite(self) -> list[str]:
        """The arrays in which the last `checksums` found NaN or infinity."""

    def reset_hyperparameters(self) -> None:
        """After a restore: takes those that the state holds from `init`, so that a changed setting has its effect."""

    def pieces(self, name: str) -> Pieces:
        """This host's share of one array, by its name in `checksums`. Together the hosts have each part once."""

    def export(self, folder: Path | None) -> None:
        """All hosts gather the state. The one that is given a folder calls the workload's `export` with a copy."""

    def shards(self) -> list[Shard]:
        """Those of this host's devices, each once. There need be no state yet."""

    def copy_shards(self) -> tuple[dict[Shard, "np.ndarray"], bytes]:
        """Their content, good until the next step, and all of the state that is no array. No host is waited for."""

    def load_shards(self, read: Callable[[Shard], "np.ndarray"], values: bytes) -> None:
        """Makes the state of them. `read` gives a shard's bytes."""

    def start_save(self, location: str) -> None: ...

    def saving(self) -> bool: ...

    def wait_for_save(self) -> None: ...

    def restore(self, location: str) -> None: ...


class Framework(Protocol):
    """Importing its module must not import the framework, since `variables` have to be set first."""

    modules: ClassVar[tuple[str, ...]]
    """Worth importing ahead of time."""
    training_modules: ClassVar[tuple[str, ...]]
    scripts_start_children: ClassVar[bool]
    """Its scripts may leave the devices to processes that they start."""
    emulated_script_note: ClassVar[str | None]
    """What a script's author must be told about several emulated hosts."""

    def __init__(self, config: RuntimeConfig, phases: Phases) -> None: ...

    @staticmethod
    def variables(config: RuntimeConfig) -> dict[str, str]: ...

    @staticmethod
    def portable(value: Any) -> Any:
        """A stand-in for the value that can be unpickled without a backend, or the value itself."""

    def start(self) -> Devices:
        """Meets the other hosts and takes the chips."""

    def start_on_import(self, when_imported: ImportHook) -> None:
        """Leaves the import and the devices to a script, and makes its hosts meet when it gets there."""

    def start_in_child(self, when_imported: ImportHook) -> None:
        """The same in a process that a script has started, if `scripts_start_children`."""

    def launch(self, function: Callable[..., None], *args: Any) -> None:
        """Calls it once for each replica on this host."""

    def process_index(self) -> int: ...

    def wait_for_devices(self) -> None:
        """Returns once all work that has been dispatched is done."""

    def sum_over_devices(self, value: int) -> int:
        """One collective, to which each of this host's devices adds the value."""

    def expects_sigterm(self) -> bool:
        """Whether a script may save on SIGTERM although it has no handler of its own."""

    def awaits_peers(self, is_idle: bool) -> bool | None:
        """Whether work that spans hosts is pending, or any if `is_idle`. None if unknown. Another thread may ask."""

    def has_started_devices(self) -> bool:
        """In this process. Asking imports and starts nothing."""

    def device_memory(self) -> list[DeviceMemory]: ...

    def hold_pattern(self, num_bytes: int) -> AbstractContextManager[list[str]]:
        """Keeps this much on every local device, and gives those that did not read back what was written."""

    def trace(self, folder: Path) -> AbstractContextManager[Callable[[int], AbstractContextManager[object]]]:
        """Profiles this host into an .xplane.pb file below the folder. It gives what marks a step in the trace."""

    def engine(self, workload: "Workload", *, seed: int, batch_size: int, layout: Layout) -> Engine: ...
