"""A layout on torch_xla's devices: their order in the mesh, this host's rows, and each device's part of a tensor."""

import logging
from collections.abc import Callable
from math import gcd, prod
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting
from tpu_ray.frameworks.torch_xla import shards
from tpu_ray.frameworks.torch_xla.mesh import SliceMesh, local_ordinals
from tpu_ray.frameworks.torch_xla.state import replace_data
from tpu_ray.slices.layout import DATA, FSDP, Layout, Spec, plain_spec, shown_axes


class TrainingMesh:
    """On a TPU it spans the slices. An emulated host has one of its own, with the same axes, smaller."""

    def __init__(self, slice_mesh: SliceMesh, layout: Layout) -> None:
        devices = int(slice_mesh.mesh.size())  # torch_xla parses a mesh from its text, where a NumPy integer fails.
        self._own = own = layout if slice_mesh.spans_slice else _within_host(layout, devices)
        self.layout = layout if layout.is_chosen else own
        """What specs are held against."""
        self.mesh = xs.Mesh(device_order(own), tuple(own.axes.values()), tuple(own.axes))
        self._hosts = 1 if slice_mesh.spans_slice else slice_mesh.hosts
        self._host = 0 if slice_mesh.spans_slice else torch.distributed.get_rank()
        places = {ordinal: place for place, ordinal in np.ndenumerate(self.mesh.get_logical_mesh())}
        self._places = [dict(zip(own.axes, places[ordinal], strict=True)) for ordinal in local_ordinals()]
        self._row_parts = sorted({self._part(place, own.row_axes) for place in self._places})

    def rows(self, batch_size: int) -> tuple[int, ...]:
        """This host's rows of the global batch. On a TPU, a host's devices need not be neighbours in the mesh."""
        each, first = batch_size // self._hosts // self._own.row_parts, self._host * self._own.row_parts
        return tuple(row for part in self._row_parts for row in range((first + part) * each, (first + part + 1) * each))

    def shard_batch(self, rows: np.ndarray[Any, Any]) -> torch.Tensor:
        """This host's rows, as its part of a tensor that is sharded by row over the mesh."""
        each, tensor = len(rows) // len(self._row_parts), torch.tensor(rows)
        parts = dict(zip(self._row_parts, tensor.split(each), strict=True))
        shape, spec = (each * self._own.row_parts, *rows.shape[1:]), (self._own.row_axes, *[()] * (rows.ndim - 1))
        return self._assemble(shape, spec, lambda index: parts[index[0].start // each])

    def place(self, tensor: torch.Tensor, spec: Spec) -> None:
        """In place. Each device is sent only its own shard. A tensor on the meta device becomes NaN, or 0."""

        def part(index: tuple[slice, ...]) -> torch.Tensor:
            own = tensor.detach()[index]
            filler = torch.nan if own.is_floating_point() else 0
            return torch.full(own.shape, filler, dtype=own.dtype) if own.is_meta else own

        if tensor.device.type == "xla":
            torch_xla._XLAC._xla_mark_sharding(tensor, self._sharding(spec))
        else:
            replace_data(tensor, self._assemble(tuple(tensor.shape), spec, part))

    def _assemble(
        self, shape: tuple[int, ...], spec: Spec, part: Callable[[tuple[slice, ...]], torch.Tensor]
    ) -> torch.Tensor:
        if prod(map(self._own.parts, spec)) == 1:
            return shards.replicate(part(tuple(slice(0, length) for length in shape)))
        own = [part(self._index(place, shape, spec)).contiguous() for place in self._places]
        whole: torch.Tensor = torch_xla._XLAC._global_tensor_from_cpu_shards(own, self._sharding(spec), shape)
        return whole

    def _sharding(self, spec: Spec) -> Any:
        splitting = tuple(tuple(axis for axis in axes if self._own.axes[axis] > 1) for axes in spec)
        return self.mesh.get_op_sharding(plain_spec(splitting) if any(splitting) else ())

    def _index(self, place: dict[str, int], shape: tuple[int, ...], spec: Spec) -> tuple[slice, ...]:
        sizes = [
            (self._part(place, axes), length // self._own.parts(axes)) for length, axes in zip(shape, spec, strict=True)
        ]
        return tuple(slice(part * each, (part + 1) * each) for part, each in sizes)

    def _part(self, place: dict[str, int], axes: tuple[str, ...]) -> int:
        part = 0
        for axis in axes:
            part = part * self._own.axes[axis] + place[axis]
        return part


def device_order(layout: Layout) -> np.ndarray[Any, Any]:
    """torch_xla's HybridMesh is a copy of JAX's helpers, which lay the axes along the torus."""
    attributes = sorted(xr.global_runtime_device_attributes(), key=lambda own: int(own["name"].rpartition(":")[2]))
    if not layout.is_chosen:
        return np.arange(len(attributes))
    if "coords" in attributes[0]:
        data, *others = layout.axes.values()
        within, between = (data // layout.num_slices, *others), (layout.num_slices, *[1] * len(others))
        try:
            return np.asarray(xs.HybridMesh(ici_mesh_shape=within, dcn_mesh_shape=between).device_ids)
        except (ValueError, AssertionError, NotImplementedError) as error:  # As on chips with two devices.
            logging.getLogger("tpu_ray").warning("The devices stay in their own order. HybridMesh says: %r", error)
    return np.argsort([own.get("slice_index", 0) for own in attributes], kind="stable")


def _within_host(layout: Layout, devices: int) -> Layout:
    """Emulated hosts are linked only by averaging their gradients, so only rows can be split between them."""
    others = {name: size for name, size in layout.axes.items() if name not in layout.row_axes}
    for_rows, left_over = divmod(devices, layout.parts(others))
    if left_over:
        raise InputError(
            f"{setting('mesh')} has {shown_axes(others)}, which would reach across hosts of {devices} devices. "
            "A TPU allows that, but the emulator can't link torch_xla's hosts so. Here, keep it within one host."
        )
    fsdp = gcd(layout.axes.get(FSDP, 1), for_rows)
    sizes = {**layout.axes, DATA: for_rows // fsdp} | ({FSDP: fsdp} if FSDP in layout.axes else {})
    return Layout(sizes, layout.state_axis, is_chosen=layout.is_chosen)
