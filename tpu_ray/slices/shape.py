"""From a slice's name, as people type it, to its shape."""

import difflib
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from tpu_ray.core.errors import InputError
from tpu_ray.slices.generations import GENERATIONS, GIB, Generation, Topology

_NAME = re.compile(r"(?:tpu[-_ ]?)?v?(\d[a-z]*)[-_ ](\d{1,9})", re.ASCII)
_SPELLINGS = {"v5lite": GENERATIONS["v5e"]} | {
    spelling: generation for generation in GENERATIONS.values() for spelling in (generation.name, generation.ray_name)
}
_CHIP_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}


@dataclass(frozen=True)
class SliceShape:
    """A kind of slice: its generation, topology and hosts."""

    generation: Generation
    topology: Topology
    chips_per_host: int

    @property
    def suffix(self) -> int:
        return self.chips * self.generation.suffix_per_chip

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.suffix}"

    @property
    def pod_type(self) -> str:
        """The name in Ray's labels and resources."""
        return f"{self.generation.ray_name}-{self.suffix}"

    @property
    def accelerator_type(self) -> str:
        """The name in Google's API and in TPU_ACCELERATOR_TYPE."""
        return f"{self.generation.api_name}-{self.suffix}"

    @property
    def topology_name(self) -> str:
        return "x".join(map(str, self.topology))

    @property
    def chips(self) -> int:
        return prod(self.topology)

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.generation.devices_per_chip

    @property
    def hbm_bytes_per_device(self) -> int:
        return int(self.generation.usable_hbm_gib * GIB)

    @property
    def peak_flops(self) -> float:
        """Of the whole slice, in bf16 FLOP/s."""
        return self.chips * self.generation.peak_tflops * 1e12

    @property
    def chips_per_host_bounds(self) -> Topology:
        return _CHIP_BOUNDS[self.chips_per_host]

    @property
    def host_bounds(self) -> Topology:
        sides = (*self.topology, 1)[:3]
        return tuple(max(1, side // per) for side, per in zip(sides, self.chips_per_host_bounds, strict=True))

    def as_seen(self, topology_label: str | None, chips_on_host: int) -> "SliceShape":
        """Settles what the name leaves open from a live node. What contradicts the name is ignored."""
        shape = self
        if topology_label and re.fullmatch(r"\d+(x\d+){1,2}", topology_label, re.ASCII):
            topology = tuple(map(int, topology_label.split("x")))
            if prod(topology) == self.chips:
                shape = replace(shape, topology=topology)
        # A 2x4 of v5e or v6e is one 8-chip VM or two 4-chip VMs, under the same name.
        if self.chips_per_host == 8 and chips_on_host == 4:
            shape = replace(shape, chips_per_host=4)
        return shape


def shapes_of(generation: Generation) -> list[SliceShape]:
    """Every size of a generation, smallest first."""

    def chips_per_host(chips: int) -> int:
        return chips if chips <= 8 and generation.suffix_per_chip == 1 else min(chips, 4)

    return [SliceShape(generation, topology, chips_per_host(prod(topology))) for topology in generation.topologies]


@lru_cache(maxsize=64)  # Every host of a slice gives the same name.
def resolve_slice(name: str) -> SliceShape:
    match = _NAME.fullmatch(name.strip().lower())
    if not match:
        raise InputError(f"{name!r} is not a slice name. Names look like v4-32, v5e-16, v6e-8 or tpu7x-16.")
    spelling, suffix = f"v{match[1]}", int(match[2])
    if spelling in _SPELLINGS:
        shapes = shapes_of(_SPELLINGS[spelling])
        if exact := [shape for shape in shapes if shape.suffix == suffix]:
            return exact[0]
        nearest = sorted(_nearest(shapes, suffix)[:3], key=lambda shape: shape.suffix)
    else:
        alike = difflib.get_close_matches(spelling, GENERATIONS, n=3, cutoff=0)
        nearest = [_nearest(shapes_of(GENERATIONS[generation]), suffix)[0] for generation in alike]
    raise InputError(
        f"There is no slice called {name!r}. The nearest valid names: {', '.join(s.name for s in nearest)}."
    )


def _nearest(shapes: list[SliceShape], suffix: int) -> list[SliceShape]:
    return sorted(shapes, key=lambda shape: abs(shape.suffix - suffix))
