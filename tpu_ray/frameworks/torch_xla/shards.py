"""Moves tensors between the host and its devices, shard by shard. Nothing here compiles."""

from itertools import chain

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs

from tpu_ray.frameworks.torch_xla.state import HostCopy, replace_data

_XLA = torch_xla._XLAC


def replicate(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on every device."""
    tensor = tensor.detach().contiguous()
    spec = _XLA.XlaShardingSpec(tensor, [], [], [], int(xs.ShardingType.REPLICATED), False)
    sent: torch.Tensor = _XLA._xla_tensors_from_aten([tensor], [str(torch_xla.device())], [spec])[0]
    return sent


def sharding_of(tensor: torch.Tensor) -> str:
    """As XLA writes it. Empty if the tensor has been given none."""
    return str(_XLA._get_xla_sharding_spec(tensor)) if tensor.device.type == "xla" else ""


def settle() -> None:
    """Shards can be read only once nothing is pending."""
    torch_xla.sync()
    xm.wait_device_ops()


@torch.no_grad()
def copy_to_host(tensor: torch.Tensor) -> HostCopy:
    if "devices" not in sharding_of(tensor):
        return HostCopy.of_whole(tensor.clone() if tensor.device.type == "cpu" else tensor.cpu())
    copy = room_for(tensor)
    for (_, offsets), (shard, _) in zip(copy.by_device, _XLA._get_local_shards([tensor])[0], strict=True):
        # An uneven split pads the last shards.
        copy.parts[offsets] = shard[tuple(map(slice, copy.parts[offsets].shape))]
    return copy


def room_for(tensor: torch.Tensor) -> HostCopy:
    """What `copy_to_host` would give, without the values."""
    if "devices" not in sharding_of(tensor):
        return HostCopy.of_whole(torch.empty(tensor.shape, dtype=tensor.dtype))
    parts, by_device = {}, []
    for replica, index in _XLA._get_local_shard_replica_and_indices([tensor])[0]:
        offsets = tuple(axis.start for axis in index)
        parts[offsets] = torch.empty([axis.stop - axis.start for axis in index], dtype=tensor.dtype)
        by_device.append((replica, offsets))
    return HostCopy(tuple(tensor.shape), tensor.dtype, parts, tuple(by_device), _XLA._get_xla_op_sharding(tensor))


def fill(tensor: torch.Tensor, copy: HostCopy) -> None:
    """In place, and split as the copy was. What was pending on the tensor never runs."""
    first = next(iter(copy.parts.values()))
    if tensor.device.type != "xla":
        data = first.clone()
    elif copy.is_split:
        shards = [copy.parts[offsets] for _, offsets in copy.by_device]
        data = _XLA._global_tensor_from_cpu_shards(shards, copy.sharding, copy.shape)
    else:
        data = replicate(first)
    replace_data(tensor, data)


def join(copies: list[HostCopy]) -> torch.Tensor:
    """The whole tensor, from hosts that have all its parts between them."""
    whole = torch.empty(copies[0].shape, dtype=copies[0].dtype)
    for index, part in chain.from_iterable(copy.indexed() for copy in copies):
        whole[index] = part
    return whole
