"""What makes a plain PyTorch step run as one unchanging program, with the same result on every host."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch_xla.core.xla_model as xm

from tpu_ray.frameworks.batches import flat_metrics
from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
from tpu_ray.frameworks.torch_xla.state import State, submodules


def seed_step(slice_mesh: SliceMesh, seed: int, step: int, stream: int) -> None:
    """Random numbers depend on the step alone, so that a restored run draws those that the first one did."""
    host = (
        0 if slice_mesh.spans_slice else torch.distributed.get_rank()
    )  # Otherwise hosts' rows would share dropout masks.
    on_host, *on_devices = np.random.SeedSequence((seed % 2**64, step, stream)).generate_state(2 + host).tolist()
    torch.default_generator.manual_seed(on_host)
    xm.set_rng_state(on_devices[host])


@contextmanager
def after_each_backward(action: Callable[[], None]) -> Iterator[None]:
    """Autograd's own hooks run inside its engine, where the gradients are not all there yet."""
    backward, depth = torch.autograd.backward, 0

    def backward_then_act(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        depth += 1  # Activation checkpointing may call it from within.
        try:
            backward(*args, **kwargs)
        finally:
            depth -= 1
        if not depth:
            action()

    torch.autograd.backward = backward_then_act
    try:
        yield
    finally:
        torch.autograd.backward = backward


@contextmanager
def evaluating(state: State) -> Iterator[None]:
    modes = [(module, module.training) for module in submodules(state)]
    for module, _ in modes:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def running_statistics(state: State) -> list[torch.Tensor]:
    """Batch norm's, which follow the rows and not the gradients."""
    return [
        buffer
        for module in submodules(state)
        if module.training and getattr(module, "track_running_stats", False)
        for buffer in module.buffers(recurse=False)
        if buffer.is_floating_point()
    ]


class Metrics:
    """Those on the devices come back in one transfer."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        given = flat_metrics(given)
        for name, value in given.items():
            if (shape := tuple(np.shape(value) if not torch.is_tensor(value) else value.shape)) and set(shape) != {1}:
                raise TypeError(f"The metric {name!r} must be one number, but has shape {shape}.")
        self._names = sorted(given)
        self._counts = {name for name, value in given.items() if name in ("tokens", "model_flops") or _is_whole(value)}
        lazy = {name: value for name, value in given.items() if torch.is_tensor(value) and value.device.type == "xla"}
        self._known = {name: float(value) for name, value in given.items() if name not in lazy}
        self._lazy_names = list(lazy)
        self.tensors = [torch.stack([value.detach().float().reshape(()) for value in lazy.values()])] if lazy else []

    def read(self) -> dict[str, float]:
        fetched = self.tensors[0].cpu().tolist() if self.tensors else []
        found = self._known | dict(zip(self._lazy_names, fetched, strict=True))
        return {name: found[name] for name in self._names}

    def read_across(self, slice_mesh: SliceMesh) -> dict[str, float]:
        """For hosts that each saw only their own rows: counts add up, and the rest are means."""
        own = self.read()
        scaled = [value * slice_mesh.hosts if name in self._counts else value for name, value in own.items()]
        means = torch.tensor(scaled, dtype=torch.float64)
        slice_mesh.average([means])
        return dict(zip(own, means.tolist(), strict=True))


def _is_whole(value: Any) -> bool:
    return not value.is_floating_point() if torch.is_tensor(value) else isinstance(value, int | np.integer)
