"""Small checks on a started mesh."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs

from tpu_ray.frameworks.torch_xla.memory import device_names
from tpu_ray.frameworks.torch_xla.mesh import SliceMesh, local_ordinals

_SCRAMBLE = 1640531527


def sum_over_devices(slice_mesh: SliceMesh, value: int) -> int:
    return slice_mesh.total(int(slice_mesh.shard_batch(np.full(len(local_ordinals()), value, np.int32)).sum()))


@contextmanager
def hold_pattern(slice_mesh: SliceMesh, num_bytes: int) -> Iterator[list[str]]:
    held = [pattern(slice_mesh, num_bytes)]
    try:
        torch_xla.sync(wait=True)
        yield damaged(slice_mesh, held[0], num_bytes)
    finally:
        held.clear()


def pattern(slice_mesh: SliceMesh, num_bytes: int) -> torch.Tensor:
    """Made on the devices, in rows of 1024 words, so that no index outgrows 32 bits and a TPU pads nothing."""
    device = slice_mesh.shard_batch(np.array(local_ordinals(), np.int32).reshape(-1, 1, 1))
    row, column = (torch.arange(count, dtype=torch.int32).to("xla") for count in (-(-num_bytes // 4096), 1024))
    words = (row[:, None] * 1024 + column + device) * _SCRAMBLE
    xs.mark_sharding(words, slice_mesh.mesh, ("data", None, None))
    return words


def damaged(slice_mesh: SliceMesh, held: torch.Tensor, num_bytes: int) -> list[str]:
    """This host's devices whose part is not the pattern."""
    intact = (held == pattern(slice_mesh, num_bytes)).all(dim=2).all(dim=1).cpu()
    return [name for name, ordinal in zip(device_names(), local_ordinals(), strict=True) if not intact[ordinal]]
