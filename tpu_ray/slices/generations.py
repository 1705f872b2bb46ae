"""What each TPU generation is, and the shapes in which it is rented."""

from dataclasses import dataclass
from math import isqrt, prod

Topology = tuple[int, ...]

GIB = 2**30
_CUBE_SIDE = 4


@dataclass(frozen=True)
class Generation:
    """The facts about one kind of TPU."""

    name: str
    ray_name: str
    """The spelling in Ray's labels and resources."""
    api_name: str
    """The spelling in Google's API and in TPU_ACCELERATOR_TYPE."""
    suffix_per_chip: int
    """2 where the number in a slice's name counts cores, 1 where it counts chips."""
    devices_per_chip: int
    usable_hbm_gib: float
    """Per device, as the TPU compiler counts it."""
    peak_tflops: int
    """Per chip, in bf16."""
    topologies: tuple[Topology, ...]
    """The default shape of each size."""


def _squarest_block(cubes: int) -> Topology:
    sides = [side for side in range(1, isqrt(cubes) + 1) if cubes % side == 0]
    blocks = [
        (x, y, cubes // (x * y)) for x in sides for y in sides if cubes % (x * y) == 0 and x <= y <= cubes // (x * y)
    ]
    return tuple(side * _CUBE_SIDE for side in min(blocks, key=sum))


def _tori(largest: Topology) -> tuple[Topology, ...]:
    """From 64 chips up, a 3D slice is any block of 4x4x4 cubes."""
    most_cubes = prod(largest) // _CUBE_SIDE**3
    return ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), *map(_squarest_block, range(1, most_cubes + 1)))


_V2 = ((2, 2), (4, 4), (8, 8), (8, 16), (16, 16))
_V3 = ((2, 2), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16), (16, 32), (32, 32))
_LITE = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))

GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v2", "v2", "v2", 2, 2, 7.48, 46, _V2),
        Generation("v3", "v3", "v3", 2, 2, 15.48, 123, _V3),
        Generation("v4", "v4", "v4", 2, 1, 30.75, 275, _tori((16, 16, 16))),
        Generation("v5e", "v5litepod", "v5litepod", 1, 1, 15.75, 197, _LITE),
        Generation("v5p", "v5p", "v5p", 2, 1, 95.74, 459, _tori((16, 16, 24))),
        Generation("v6e", "v6e", "v6e", 1, 1, 31.25, 918, _LITE),
        Generation("tpu7x", "v7x", "tpu7x", 2, 2, 94.75, 2307, ((1, 1, 1), *_tori((16, 24, 24)))),
    )
}
