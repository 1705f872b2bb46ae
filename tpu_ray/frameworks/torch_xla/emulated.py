"""Collectives for `torch_xla.launch` on an emulated host.

There it runs a thread for each device, as on TPU v2 and v3, and the CPU client aborts on any collective between them.
So the threads exchange their tensors themselves.
"""

import operator
import threading
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import torch
import torch._C._distributed_c10d as c10d
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla._internal import pjrt, rendezvous

from tpu_ray.core.errors import Cause, Diagnosis, GangError

Tensors = torch.Tensor | list[torch.Tensor]
Groups = list[list[int]] | None

_REDUCERS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Threads:
    """The arguments are those of the functions in `xm`."""

    def __init__(self, count: int) -> None:
        self._barrier = threading.Barrier(count)
        self._offers: list[list[torch.Tensor]] = [[] for _ in range(count)]

    def all_reduce(
        self, reduce_type: str, inputs: Tensors, scale: float = 1.0, groups: Groups = None, *_: Any, **__: Any
    ) -> Tensors:
        output = None if isinstance(inputs, torch.Tensor) else inputs
        return self._exchange(inputs, groups, output, lambda parts, _: _reduced(reduce_type, parts, scale))

    def all_gather(
        self, value: Tensors, dim: int = 0, groups: Groups = None, output: Tensors | None = None, *_: Any, **__: Any
    ) -> Tensors:
        return self._exchange(value, groups, output, lambda parts, _: torch.cat(torch.atleast_1d(parts), dim))

    def reduce_scatter(
        self,
        reduce_type: str,
        input: Tensors,
        scale: float,
        scatter_dim: int,
        shard_count: int,
        groups: Groups = None,
        output: Tensors | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensors:
        def own_part(parts: list[torch.Tensor], place: int) -> torch.Tensor:
            return _reduced(reduce_type, parts, scale).chunk(shard_count, scatter_dim)[place]

        return self._exchange(input, groups, output, own_part)

    @torch.no_grad()
    def _exchange(
        self,
        given: Tensors,
        groups: Groups,
        output: Tensors | None,
        combine: Callable[[list[torch.Tensor], int], torch.Tensor],
    ) -> Tensors:
        if not (tensors := _listed(given)):
            return []
        device = tensors[0].device
        group = next((group for group in groups or () if device.index in group), range(len(self._offers)))
        self._offers[device.index] = torch_xla._XLAC._xla_get_cpu_tensors(tensors)
        self._barrier.wait()
        offers = [self._offers[ordinal] for ordinal in group]
        self._barrier.wait()
        results = [combine(list(parts), group.index(device.index)).to(device) for parts in zip(*offers, strict=True)]
        if output is None:
            return results[0] if isinstance(given, torch.Tensor) else results
        for target, result in zip(_listed(output), results, strict=True):
            target.copy_(result)
        return output


def _listed(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _reduced(reduce_type: str, parts: list[torch.Tensor], scale: float) -> torch.Tensor:
    whole: torch.Tensor = reduce(_REDUCERS[reduce_type], parts)
    return whole if scale == 1 else (whole * scale).to(whole.dtype)


def link_threads() -> None:
    """Changes nothing until `launch` sets a child up."""
    # Each host takes itself for process 0, and all would serve `xla://` on the same port of this machine.
    rendezvous._store = c10d.HashStore()
    initialize = pjrt.initialize_multiprocess
    started: list[_Threads] = []

    @wraps(initialize)
    def initialize_with_threads(local_rank: int, local_world_size: int) -> None:
        from torch.testing._internal.distributed import multi_threaded_pg

        initialize(local_rank, local_world_size)
        # A default process group for each thread, which is what torch_xla does on v2 and v3.
        multi_threaded_pg._install_threaded_pg()
        c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
        started.append(_Threads(len(xm.get_xla_supported_devices())))

    def divert(name: str) -> None:
        original = getattr(xm, name)

        @wraps(original)
        def collective(*args: Any, **kwargs: Any) -> Any:
            if started and not hasattr(_Threads, name):
                summary = f"xm.{name} can't run under `launch` in the emulator"
                raise GangError(Diagnosis(Cause.UNSUPPORTED_CALL, summary, "Run this script on a TPU."))
            return (getattr(started[0], name) if started else original)(*args, **kwargs)

        setattr(xm, name, collective)

    pjrt.initialize_multiprocess = initialize_with_threads
    for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute"):
        divert(name)
