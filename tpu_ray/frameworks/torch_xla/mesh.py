"""How hosts are joined: all that training with torch_xla does differently on an emulated slice.

On a TPU one mesh spans the slice. torch_xla's CPU client has no collectives between processes, so an emulated
host's mesh has its own devices alone, and gloo averages between hosts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from tpu_ray.frameworks.torch_xla.without_jax import leave_jax_alone


class SliceMesh:
    """Turns SPMD on and starts the devices. The hosts are those of the default process group, or this one alone."""

    def __init__(self, emulated: bool) -> None:
        leave_jax_alone()
        if not xr.is_spmd():
            xr.use_spmd()
        count = xr.global_runtime_device_count()
        self.mesh = xs.Mesh(np.arange(count), (count,), ("data",))
        self.hosts: int = dist.get_world_size() if dist.is_initialized() else 1
        self.hosts_in_mesh: int = xr.process_count()
        # On a TPU, gloo must never stand in for a mesh that came up too small: the device check reports that.
        self.spans_slice: bool = not emulated or self.hosts == 1
        self.num_devices: int = count if self.spans_slice else count * self.hosts

    def shard_batch(self, rows: np.ndarray[Any, Any]) -> torch.Tensor:
        """This host's rows, as its part of a tensor that is sharded by row over all devices."""
        by_row = xs.ShardingSpec(self.mesh, ("data",) + (None,) * (rows.ndim - 1), minibatch=True)
        sharded: torch.Tensor = xm.send_cpu_data_to_device(torch.tensor(rows), torch_xla.device(), by_row)[0]
        return sharded

    @torch.no_grad()
    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replaces each by its mean across hosts, with the same bits on all. Runs whatever is pending first."""
        if self.spans_slice or not tensors:
            return
        torch_xla.sync()
        copies = [tensor.cpu() for tensor in tensors]
        wide = torch.float64 if any(copy.dtype == torch.float64 for copy in copies) else torch.float32
        flat = torch.cat([copy.reshape(-1).to(wide) for copy in copies])
        dist.all_reduce(flat)
        flat /= self.hosts
        for tensor, mean in zip(tensors, flat.split([copy.numel() for copy in copies]), strict=True):
            tensor.copy_(mean.reshape(tensor.shape).to(tensor.dtype))

    def total(self, value: int) -> int:
        """Completes a sum over the mesh to one over the slice."""
        if self.spans_slice:
            return value
        summed = torch.tensor(value)
        dist.all_reduce(summed)
        return int(summed)


def local_ordinals() -> list[int]:
    """Where this process's devices are among all that it sees, in the order in which they are given shards."""
    return [int(name.rpartition(":")[2]) for name in torch_xla._XLAC._xla_get_runtime_devices()]
