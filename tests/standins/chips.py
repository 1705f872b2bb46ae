"""A slice's devices as far as JAX's mesh helpers read them, so that its own code orders them as it would a TPU's."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from unittest.mock import patch

_KINDS = {
    "v2": "TPU v2",
    "v3": "TPU v3",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}


@dataclass(frozen=True)
class Device:
    id: int
    coords: tuple[int, int, int]
    core_on_chip: int
    process_index: int
    slice_index: int
    device_kind: str
    platform = "tpu"


def _grid(sizes):
    """Every point, with x changing fastest."""
    return [point[::-1] for point in product(*map(range, reversed(sizes)))]


def devices_of(shape, num_slices=1):
    """Host by host, each with a block of the torus."""
    block, kind, devices = shape.chips_per_host_bounds, _KINDS[shape.generation.name], []
    for process, (slice_index, host) in enumerate(product(range(num_slices), _grid(shape.host_bounds))):
        for chip, core in product(_grid(block), range(shape.generation.devices_per_chip)):
            coords = tuple(at * length + offset for at, length, offset in zip(host, block, chip, strict=True))
            devices.append(Device(len(devices), coords, core, process, slice_index, kind))
    return devices


def arranged(layout, devices):
    """The array of `make_mesh`. A `Mesh` itself takes only real devices."""
    from tpu_ray.frameworks.jax import mesh

    with patch.object(mesh, "Mesh", lambda array, *axes: array):
        return mesh.make_mesh(layout, devices)


def rows_by_host(layout, array, batch_size):
    """The rows that each process has, in a mesh with these devices."""
    rows, each = defaultdict(set), batch_size // layout.row_parts
    for part, sharing in enumerate(array.reshape(layout.row_parts, -1)):
        for device in sharing:
            rows[device.process_index].update(range(part * each, (part + 1) * each))
    return [tuple(sorted(rows[process])) for process in sorted(rows)]
