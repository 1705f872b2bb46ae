"""The mesh over one or more slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mesh_utils import create_device_mesh
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

from tpu_ray.slices.layout import Layout, Spec, plain_spec


def make_mesh(layout: Layout, devices: Sequence[Any]) -> Mesh:
    """JAX orders each slice for its torus, and the slices follow each other along `data`.

    That is what `create_hybrid_device_mesh` does, but it needs a `slice_index`, which only a TPU's devices have.
    """
    ordered = sorted(devices, key=lambda device: getattr(device, "slice_index", 0))
    data, *others = layout.axes.values()
    each, within = len(ordered) // layout.num_slices, (data // layout.num_slices, *others)
    slices = [
        create_device_mesh(within, ordered[first : first + each], allow_split_physical_axes=True)
        for first in range(0, len(ordered), each)
    ]
    return Mesh(np.concatenate(slices), tuple(layout.axes), (AxisType.Auto,) * len(layout.axes))


def abstract_mesh(layout: Layout) -> AbstractMesh:
    return AbstractMesh(tuple(layout.axes.values()), tuple(layout.axes), (AxisType.Auto,) * len(layout.axes))


def partition_spec(spec: Spec) -> PartitionSpec:
    last = max((at for at, axes in enumerate(spec) if axes), default=-1)
    return PartitionSpec(*plain_spec(spec[: last + 1]))
