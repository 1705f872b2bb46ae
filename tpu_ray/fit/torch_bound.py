"""The least that a PyTorch workload needs: its state and its batch. Only the child process may import this."""

from collections.abc import Callable
from typing import Any

import torch

from tpu_ray.frameworks.batches import load_batch, map_arrays
from tpu_ray.frameworks.torch_xla.state import Contents, optimizers, prime, require_state, split_axis
from tpu_ray.slices.shape import SliceShape
from tpu_ray.workload import Rows, Workload


def measure_step(
    make_workload: Callable[[], Workload], sharded: bool, seed: int, num_slices: int, shape: SliceShape, batch_size: int
) -> dict[str, Any]:
    """The measured fields of a `Fit`. Tensors on the meta device have shapes, and take no memory."""
    workload, devices = make_workload(), shape.devices * num_slices
    with torch.device("meta"):
        state = require_state(workload.init(seed), "init")
    for optimizer in optimizers(state):
        prime(optimizer)
    contents = Contents(state)
    parts = dict.fromkeys(("parameter_bytes", "optimizer_bytes", "other_state_bytes", "batch_bytes"), 0)
    for name, tensor in contents.on_devices().items():
        is_parameter = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
        role = "optimizer" if contents.held_by_optimizer(name) else "parameter" if is_parameter else "other_state"
        is_split = sharded and split_axis(tuple(tensor.shape), devices) is not None
        parts[f"{role}_bytes"] += tensor.numel() * tensor.element_size() // (devices if is_split else 1)

    row_bytes: list[int] = []
    row = load_batch(workload, Rows(seed, step=1, split="train", batch_size=batch_size, indices=(0,)))
    map_arrays(lambda array: row_bytes.append(array.nbytes), row)
    parts["batch_bytes"] = sum(row_bytes) * (batch_size // devices)

    needed, limit = sum(parts.values()), shape.hbm_bytes_per_device
    return {"fits": needed <= limit, "bytes_needed": needed, "bytes_limit": limit, **parts, "lower_bound": True}
