"""Moves tensors between the host and its devices, shard by shard. Nothing here compiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs

from tpu_ray.frameworks.torch_xla.state import replace_data, split_axis

Offsets = tuple[int, ...]

_XLA = torch_xla._XLAC


@dataclass(frozen=True)
class HostCopy:
    """This host's part of a tensor. A replicated tensor has one part, the whole."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: dict[Offsets, torch.Tensor]
    is_split: bool

    def indexed(self) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        for offsets, part in self.parts.items():
            yield tuple(slice(start, start + length) for start, length in zip(offsets, part.shape, strict=True)), part

    @classmethod
    def of_whole(cls, tensor: torch.Tensor) -> "HostCopy":
        return cls(tuple(tensor.shape), tensor.dtype, {(0,) * tensor.ndim: tensor}, is_split=False)


def _partition(tensor: torch.Tensor, mesh: xs.Mesh, sharded: bool) -> tuple[str | None, ...]:
    split = split_axis(tuple(tensor.shape), mesh.size()) if sharded else None
    return tuple("data" if axis == split else None for axis in range(tensor.ndim))


def _send(tensor: torch.Tensor, mesh: xs.Mesh, partition: tuple[str | None, ...]) -> torch.Tensor:
    tensor = tensor.detach().contiguous()
    spec = xs.ShardingSpec(mesh, partition).xla_spec(tensor)
    sent: torch.Tensor = _XLA._xla_tensors_from_aten([tensor], [str(torch_xla.device())], [spec])[0]
    return sent


def place(tensor: torch.Tensor, mesh: xs.Mesh, sharded: bool) -> None:
    """In place. Each device is sent only its own shard."""
    partition = _partition(tensor, mesh, sharded)
    if tensor.device.type == "xla":
        _XLA._xla_mark_sharding(tensor, mesh.get_op_sharding(partition))
    else:
        replace_data(tensor, _send(tensor, mesh, partition))


def pin(tensor: torch.Tensor, mesh: xs.Mesh, sharded: bool) -> None:
    """For one that a step has made. Left to choose, the compiler may shard it unlike the one that it replaces."""
    if tensor.device.type == "xla" and not _XLA._get_xla_sharding_spec(tensor):
        place(tensor, mesh, sharded)


def settle() -> None:
    """Shards can be read only once nothing is pending."""
    torch_xla.sync()
    xm.wait_device_ops()


def _indices(tensor: torch.Tensor) -> list[list[slice]]:
    """For each local device. Empty if the tensor is not split."""
    if tensor.device.type != "xla" or "devices" not in _XLA._get_xla_sharding_spec(tensor):
        return []
    return [index for _, index in _XLA._get_local_shard_replica_and_indices([tensor])[0]]


def _offsets(index: list[slice]) -> Offsets:
    return tuple(axis.start for axis in index)


def _lengths(index: list[slice]) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in index)


@torch.no_grad()
def copy_to_host(tensor: torch.Tensor) -> HostCopy:
    if not (indices := _indices(tensor)):
        return HostCopy.of_whole(tensor.clone() if tensor.device.type == "cpu" else tensor.cpu())
    shards = _XLA._get_local_shards([tensor])[0]
    # An uneven split pads the last shards.
    parts = {
        _offsets(index): shard[tuple(map(slice, _lengths(index)))]
        for index, (shard, _) in zip(indices, shards, strict=True)
    }
    return HostCopy(tuple(tensor.shape), tensor.dtype, parts, is_split=True)


def room_for(tensor: torch.Tensor) -> HostCopy:
    """What `copy_to_host` would give, without the values."""
    if not (indices := _indices(tensor)):
        return HostCopy.of_whole(torch.empty(tensor.shape, dtype=tensor.dtype))
    parts = {_offsets(index): torch.empty(_lengths(index), dtype=tensor.dtype) for index in indices}
    return HostCopy(tuple(tensor.shape), tensor.dtype, parts, is_split=True)


def fill(tensor: torch.Tensor, copy: HostCopy, mesh: xs.Mesh) -> None:
    """In place, and split as the copy was. What was pending on the tensor never runs."""
    first = next(iter(copy.parts.values()))
    if tensor.device.type != "xla":
        data = first.clone()
    elif copy.is_split:
        partition = tuple(None if own == whole else "data" for own, whole in zip(first.shape, copy.shape, strict=True))
        sharding = mesh.get_op_sharding(partition)
        data = _XLA._global_tensor_from_cpu_shards(list(copy.parts.values()), sharding, copy.shape)
    else:
        data = _send(first, mesh, (None,) * first.ndim)
    replace_data(tensor, data)


def join(copies: list[HostCopy]) -> torch.Tensor:
    """The whole tensor, from hosts that have all its parts between them."""
    whole = torch.empty(copies[0].shape, dtype=copies[0].dtype)
    for index, part in chain.from_iterable(copy.indexed() for copy in copies):
        whole[index] = part
    return whole
