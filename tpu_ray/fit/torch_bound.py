"""The least that a PyTorch workload needs: its state and its batch. Only the child process may import this."""

from collections.abc import Callable
from typing import Any

import torch

from tpu_ray.fit.state import state_bytes_by_role
from tpu_ray.frameworks.batches import first_row, map_arrays
from tpu_ray.frameworks.partitioning import place_arrays
from tpu_ray.frameworks.torch_xla.state import Contents, asked_specs, optimizers, prime, require_state
from tpu_ray.slices.layout import Layout
from tpu_ray.slices.shape import SliceShape
from tpu_ray.workload import Workload


def measure_step(
    make_workload: Callable[[], Workload], seed: int, layout: Layout, shape: SliceShape, batch_size: int
) -> dict[str, Any]:
    """The measured fields of a `Fit`. Tensors on the meta device have shapes, and take no memory."""
    workload = make_workload()
    with torch.device("meta"):
        state = require_state(workload.init(seed), "init")
    asked = asked_specs(workload, state)
    for optimizer in optimizers(state):
        prime(optimizer)
    arrays = Contents(state).arrays()
    parts = state_bytes_by_role(arrays, place_arrays(arrays, asked, layout))

    row_bytes: list[int] = []
    map_arrays(lambda array: row_bytes.append(array.nbytes), first_row(workload, seed, batch_size))
    parts["batch_bytes"] = sum(row_bytes) * (batch_size // layout.row_parts)

    needed, limit = sum(parts.values()), shape.hbm_bytes_per_device
    return {"fits": needed <= limit, "bytes_needed": needed, "bytes_limit": limit, **parts, "lower_bound": True}
