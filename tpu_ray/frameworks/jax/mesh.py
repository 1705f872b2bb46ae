"""The mesh over a slice, and how an array is split over it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

DATA_AXIS = "data"


# Below this size, gathering an array costs more than its copies do.
_MIN_SHARDED = 2**10


def data_mesh(devices: Sequence[Any]) -> Mesh:
    """One axis over all devices, in an order that keeps neighbours on the torus next to each other."""
    # JAX orders only one slice at a time.
    slices: dict[int, list[Any]] = {}
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    ordered = [jax.make_mesh((len(own),), (DATA_AXIS,), devices=own).devices for _, own in sorted(slices.items())]
    return Mesh(np.concatenate(ordered), (DATA_AXIS,), (AxisType.Auto,))


def split_largest_axis(shape: tuple[int, ...], parts: int) -> PartitionSpec:
    divisible = [axis for axis, length in enumerate(shape) if length % parts == 0]
    if not divisible or np.prod(shape) < _MIN_SHARDED:
        return PartitionSpec()
    return PartitionSpec(*[None] * max(divisible, key=lambda axis: shape[axis]), DATA_AXIS)
