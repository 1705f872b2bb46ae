"""The mesh over one or more slices."""

import logging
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
    parts = [ordered[first : first + each] for first in range(0, len(ordered), each)]
    try:
        slices = [create_device_mesh(within, part, allow_split_physical_axes=True) for part in parts]
    except (TypeError, ValueError) as error:  # It loses factors of a size such as 28, whose last one is large.
        if not hasattr(ordered[0], "coords"):
            raise
        slices = [np.reshape(_host_by_host(part), within) for part in parts]
        logging.getLogger("tpu_ray").warning(
            "JAX could not lay the mesh %s along this slice's links, so the devices go host by host, and collectives "
            "may be slower. create_device_mesh says: %r",
            layout,
            error,
        )
    return Mesh(np.concatenate(slices), tuple(layout.axes), (AxisType.Auto,) * len(layout.axes))


def _host_by_host(devices: Sequence[Any]) -> list[Any]:
    """Along x, then y, then z. So the last axes, which talk most, get one host's chips, and then its neighbours'."""
    hosts: dict[int, list[Any]] = {}
    for device in sorted(devices, key=lambda own: (*reversed(own.coords), own.core_on_chip)):
        hosts.setdefault(device.process_index, []).append(device)
    return [device for own in hosts.values() for device in own]


def abstract_mesh(layout: Layout) -> AbstractMesh:
    return AbstractMesh(tuple(layout.axes.values()), tuple(layout.axes), (AxisType.Auto,) * len(layout.axes))


def partition_spec(spec: Spec) -> PartitionSpec:
    last = max((at for at, axes in enumerate(spec) if axes), default=-1)
    return PartitionSpec(*plain_spec(spec[: last + 1]))
