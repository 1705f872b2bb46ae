"""What stays the same whichever slice and batch are tried."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tpu_ray.core.errors import InputError
from tpu_ray.fit.process import COMPILE_TIMEOUT_S
from tpu_ray.slices.layout import Layout
from tpu_ray.slices.shape import SliceShape
from tpu_ray.workload import Workload


@dataclass(frozen=True)
class FitSpec:
    """The workload to compile, and the process to compile it in."""

    make_workload: Callable[[], Workload]
    """Called in a child process, which `python` runs with `env`."""
    sharded: bool
    mesh: Mapping[str, int] | None = None
    framework: str = "jax"
    seed: int = 0
    num_slices: int = 1
    python: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout_s: float = COMPILE_TIMEOUT_S
    """For each compile."""

    def __post_init__(self) -> None:
        require_positive(num_slices=self.num_slices, timeout_s=self.timeout_s)

    def layout(self, shape: SliceShape) -> Layout:
        return Layout.of(self.mesh, self.sharded, shape.devices, self.num_slices)


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise InputError(f"{name} must be above 0, but is {value}.")
