"""What a gang was asked to be."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tpu_ray import frameworks
from tpu_ray.core import redaction
from tpu_ray.core.errors import InputError
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.diagnosis.checks import CHECKS
from tpu_ray.slices.shape import SliceShape
from tpu_ray.slices.wiring import JOINS_SLICES, ties_to_other_hosts

CHECK_NAMES = (*CHECKS, "devices", "storage", "program", "state", "finite", "memory", "data")


@dataclass(frozen=True)
class GangSpec:
    """The checked arguments of a gang."""

    shape: SliceShape
    framework: str | None = "jax"
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    python: str | None = None
    num_slices: int = 1
    skip_checks: Collection[str] = ()
    timeouts: Timeouts = field(default_factory=Timeouts)
    isolated: bool = False
    """Each host's runtime has its own chips only."""
    also_preload: tuple[str, ...] = ()
    """Modules to import ahead of time beside the framework, so that a restart does not."""
    for_script: bool = False
    """Imports nothing and touches no device: the script does that itself."""
    bring: tuple[str, ...] = ()
    """Installed packages to ship like local ones, since the runtime's Python may lack them."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """Those that the runtimes are given in other ways than `env`. The hosts mask them in their own logs too."""
    min_slices: int | None = None
    """The fewest to go on with. None is `num_slices`."""

    def __post_init__(self) -> None:
        if self.framework is not None:
            frameworks.framework_class(self.framework)
        if not isinstance(self.isolated, bool):
            raise InputError(f"isolated must be True or False, not {self.isolated!r}.")
        if not isinstance(self.num_slices, int):
            raise InputError(f"num_slices must be a whole number, not {self.num_slices!r}.")
        if self.num_slices < 1:
            raise InputError(f"num_slices must be at least 1, not {self.num_slices}.")
        fewest = self.min_slices
        if fewest is not None and (type(fewest) is not int or not 1 <= fewest <= self.num_slices):
            raise InputError(
                f"min_slices must be a whole number from 1 to num_slices, {self.num_slices}, not {fewest!r}."
            )
        if isinstance(self.skip_checks, str):
            object.__setattr__(self, "skip_checks", [self.skip_checks])
        if unknown := [name for name in self.skip_checks if name not in CHECK_NAMES]:
            raise InputError(f"There is no check called {unknown[0]!r}. They are: {', '.join(CHECK_NAMES)}.")
        for name, value in self.env.items():
            if not re.fullmatch(r"[^=\s\0]+", name):
                raise InputError(f"{name.partition('=')[0]!r} can't be the name of a variable.")
            if not isinstance(value, str) or "\0" in value:
                raise InputError(f"The value of the variable {name} must be text, not {type(value).__name__}.")
            if self.isolated and ties_to_other_hosts(name):
                raise InputError(f"Take {name} out of env: isolated=True gives each host its own.")
            if self.num_slices > 1 and name in JOINS_SLICES:
                raise InputError(f"Take {name} out of the runtimes' env: each start sets it for the slices then held.")
        redaction.remember_env(self.env)
        redaction.remember_all([*self.secrets, *redaction.inherited_secrets(os.environ)])

    @property
    def num_hosts(self) -> int:
        return self.shape.hosts * self.num_slices

    @property
    def num_devices(self) -> int:
        return self.shape.devices * self.num_slices

    @property
    def preload(self) -> tuple[str, ...]:
        if self.for_script or self.framework is None:
            return ()
        return (*frameworks.framework_class(self.framework).modules, *self.also_preload)
