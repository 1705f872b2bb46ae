"""What the probes report about one host, and the checks read."""

from dataclasses import dataclass, field
from enum import StrEnum

from tpu_ray.core.settings import setting

PACKAGES = ("jax", "jaxlib", "libtpu", "torch", "torch_xla")


@dataclass(frozen=True)
class Holder:
    """A process that has a chip's device file open."""

    pid: int | None
    """None when the kernel says that the device is busy, but the process is hidden from us."""
    user: str
    command: str
    device: str

    def __str__(self) -> str:
        if self.pid is None:
            return f"{self.device} is held by a process of another user or container"
        return f"{self.device} is held by pid {self.pid} of {self.user}: {self.command}"


class Source(StrEnum):
    """Where a variable's value came from."""

    USER = "env="
    ENVIRONMENT = "environment"
    METADATA = "metadata"

    def __str__(self) -> str:
        return setting(self.value)


@dataclass(frozen=True)
class Variable:
    """A variable's value on one host, and its source."""

    value: str
    source: Source


@dataclass(frozen=True)
class Package:
    """An installed package, and the versions of others that it asks for."""

    version: str
    pins: tuple[str, ...] = ()
    """Its requirements on the other packages that we track, as its metadata words them."""


@dataclass(frozen=True)
class PythonFacts:
    """The Python that a runtime would run in."""

    executable: str
    version: str = ""
    packages: dict[str, Package] = field(default_factory=dict)
    importable: frozenset[str] = frozenset()
    """Includes what is there without a version, such as a source checkout on PYTHONPATH."""
    error: str | None = None
    """Why it could not be asked."""
    timed_out: bool = False


@dataclass(frozen=True)
class HostFacts:
    """All that preflight knows of one host."""

    rank: int
    address: str
    advertised_tpus: float
    chips: int
    """On the PCI bus."""
    device_files: tuple[str, ...]
    python: PythonFacts
    actor_python_version: str
    """Ray makes sure that the driver has the same minor version."""
    variables: dict[str, Variable] = field(default_factory=dict)
    forbidden_files: tuple[str, ...] = ()
    """Device files that this user may not open."""
    holders: tuple[Holder, ...] = ()
    driver_pid: int | None = None
    metadata_error: str | None = None
    hidden_metadata: frozenset[str] = frozenset()
    """Those of the variables that metadata has a value for too. It counts again if they are cleared."""

    def in_metadata(self, name: str) -> bool:
        variable = self.variables.get(name)
        return name in self.hidden_metadata or (variable is not None and variable.source is Source.METADATA)

    def value(self, name: str) -> str | None:
        return variable.value if (variable := self.variables.get(name)) else None


@dataclass(frozen=True)
class Target:
    """A port of one host, as another will dial it."""

    rank: int
    host: str
    port: int
    purpose: str = ""
    error: str = field(default="", compare=False)
    """Why dialling it failed."""
    unsure: bool = field(default=False, compare=False)
    """No connection was tried, as the name gave no address. A new pod's name can take a while to appear."""
