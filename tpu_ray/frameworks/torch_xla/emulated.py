"""Collectives for `torch_xla.launch` on an emulated slice.

There it runs a thread for each device, as on TPU v2 and v3, and the CPU client aborts on any collective between them.
So the replicas exchange their tensors themselves: within a host directly, and between hosts through a store.
"""

import operator
import pickle
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce, wraps
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch._C._distributed_c10d as c10d
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, rendezvous

from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.text import ranges
from tpu_ray.core.tracebacks import is_the_users_file
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.frameworks.torch_xla.group import open_store

Tensors = torch.Tensor | list[torch.Tensor]
Groups = list[list[int]] | None

_PART_BYTES = 4 * 2**20
_FINISHED = "nothing, having finished"
_REDUCERS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Offer(NamedTuple):
    """What one replica brings to a collective."""

    rank: int
    call: str
    """All replicas must agree on it."""
    line: str
    tensors: list[torch.Tensor]


class _Replicas:
    """This host's threads. The arguments are those of the functions in `xm`."""

    def __init__(self, config: RuntimeConfig) -> None:
        self._config, self._count = config, len(xm.get_xla_supported_devices())
        self.first = 0 if config.isolated else config.process_id * self._count
        self.hosts = 1 if config.isolated else config.num_hosts
        self._store = open_store(config) if self.hosts > 1 else None
        self._barrier = threading.Barrier(self._count, self._swap_with_other_hosts)
        self._own: dict[int, _Offer] = {}
        self._all: list[_Offer] = []
        self._round = 0

    def finish(self) -> None:
        """On a TPU, replicas that went on to another collective would wait for this one for ever."""
        self._meet(torch_xla.device().index, _FINISHED, [])

    def all_reduce(
        self, reduce_type: str, inputs: Tensors, scale: float = 1.0, groups: Groups = None, *_: Any, **__: Any
    ) -> Tensors:
        output = None if isinstance(inputs, torch.Tensor) else inputs
        return self._exchange(
            f"all_reduce ({reduce_type})", inputs, groups, output, lambda parts, _: _reduced(reduce_type, parts, scale)
        )

    def all_gather(
        self,
        value: Tensors,
        dim: int = 0,
        groups: Groups = None,
        output: Tensors | None = None,
        pin_layout: bool = True,
        *_: Any,
        **__: Any,
    ) -> Tensors:
        if pin_layout and not isinstance(value, torch.Tensor):
            raise RuntimeError("torch_xla gathers a list of tensors only with pin_layout=False.")
        if any(not own.ndim for own in _listed(value)):
            raise IndexError("torch_xla can't gather a tensor that has no dimensions. Give it one, with reshape(1).")
        return self._exchange("all_gather", value, groups, output, lambda parts, _: torch.cat(parts, dim))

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
        if odd := [own.shape[scatter_dim] for own in _listed(input) if own.shape[scatter_dim] % shard_count]:
            raise RuntimeError(f"torch_xla can't scatter a length of {odd[0]} in {shard_count} equal parts.")

        def own_part(parts: list[torch.Tensor], place: int) -> torch.Tensor:
            return _reduced(reduce_type, parts, scale).chunk(shard_count, scatter_dim)[place]

        return self._exchange("reduce_scatter", input, groups, output, own_part)

    @torch.no_grad()
    def _exchange(
        self,
        name: str,
        given: Tensors,
        groups: Groups,
        output: Tensors | None,
        combine: Callable[[list[torch.Tensor], int], torch.Tensor],
    ) -> Tensors:
        if not (tensors := _listed(given)):
            return []
        device = tensors[0].device
        call = f"{name} of {', '.join(f'{own.dtype}{list(own.shape)}'.removeprefix('torch.') for own in tensors)}"
        everyone = self._meet(device.index, call, torch_xla._XLAC._xla_get_cpu_tensors(tensors))
        ordinal = self.first + device.index
        group = next((group for group in groups or () if ordinal in group), range(len(everyone)))
        offers = [everyone[member].tensors for member in group]
        results = [combine(list(parts), group.index(ordinal)).to(device) for parts in zip(*offers, strict=True)]
        if output is None:
            return results[0] if isinstance(given, torch.Tensor) else results
        for target, result in zip(_listed(output), results, strict=True):
            target.copy_(result)
        return output

    def _meet(self, index: int, call: str, tensors: list[torch.Tensor]) -> list[_Offer]:
        self._own[index] = _Offer(self._config.rank, call, "" if call == _FINISHED else _users_line(), tensors)
        self._barrier.wait()
        if len({offer.call for offer in self._all}) > 1:
            raise GangError(_mismatch(self._all))
        return self._all

    def _swap_with_other_hosts(self) -> None:
        """One thread does it, once all of this host's have arrived."""
        self._all = [self._own[index] for index in range(self._count)]
        if store := self._store:
            own, self._round = self._config.process_id, self._round + 1
            data = pickle.dumps(self._all)
            # The store takes 8 MiB at a time.
            parts = [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]
            for key, part in enumerate([b"%d" % len(parts), *parts]):
                store.set(f"{self._round}/{own}/{key}", part)  # type: ignore[arg-type]
            self._all = [offer for host in range(self.hosts) for offer in pickle.loads(self._read(host))]
            # Nothing may be deleted, and the store's host may not exit, before all have read.
            if store.add(f"{self._round}/read", 1) == self.hosts:
                store.set(f"{self._round}/done", "")
            is_last = any(offer.call == _FINISHED for offer in self._all)
            if own == 0 or not is_last:
                store.wait([f"{self._round}/done"])
            for key in range(0 if is_last else len(parts) + 1):
                store.delete_key(f"{self._round}/{own}/{key}")

    def _read(self, host: int) -> bytes:
        assert self._store is not None
        count = int(self._store.get(f"{self._round}/{host}/0"))
        return b"".join(self._store.get(f"{self._round}/{host}/{key + 1}") for key in range(count))


def _users_line() -> str:
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    own = ((file, line) for file, line in frames if is_the_users_file(file) and "/tpu_ray/frameworks/" not in file)
    return next((f" at {file.rpartition('/')[2]}:{line}" for file, line in own), "")


def _mismatch(offers: list[_Offer]) -> Diagnosis:
    ordinals: dict[tuple[str, str], list[int]] = defaultdict(list)
    for ordinal, offer in enumerate(offers):
        ordinals[offer.call, offer.line].append(ordinal)
    odd = min(ordinals.values(), key=len)
    return Diagnosis(
        Cause.PROGRAM_MISMATCH,
        f"replica {ranges(odd)} made other collective calls than the rest{offers[odd[0]].line}, which hangs on a TPU",
        "Every replica must make the same collective calls. Give all the same number of steps, and reduce a metric "
        "before branching on it.",
        sorted({offers[ordinal].rank for ordinal in odd}),
        "\n".join(f"replica {ranges(own)}: {call}{line}" for (call, line), own in ordinals.items()),
    )


def _listed(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _reduced(reduce_type: str, parts: list[torch.Tensor], scale: float) -> torch.Tensor:
    whole: torch.Tensor = reduce(_REDUCERS[reduce_type], parts)
    return whole if scale == 1 else (whole * scale).to(whole.dtype)


def _number_across_hosts(replicas: _Replicas, config: RuntimeConfig) -> None:
    native: Any = torch_xla._XLAC
    ordinal, count = native._xla_get_default_device_ordinal, native._xla_get_replication_devices_count()
    native._xla_get_default_device_ordinal = lambda: replicas.first + ordinal()
    native._xla_get_replication_devices_count = lambda: count * replicas.hosts
    native._xla_get_process_index = lambda: replicas.first // count
    native._xla_get_num_processes = lambda: replicas.hosts
    native._xla_get_all_devices = native._xla_get_all_runtime_devices = lambda: [
        f"CPU:{own}" for own in range(count * replicas.hosts)
    ]
    xr.host_index = lambda: 0 if config.isolated else config.rank


def link_replicas(config: RuntimeConfig, joining: Callable[[], AbstractContextManager[None]]) -> Callable[[], None]:
    """Changes nothing until `launch` sets a child up. Gives what a replica calls when it has finished."""
    # All hosts would serve `xla://` on the same port of this machine. The `xla` backend keeps nothing in its store.
    rendezvous._store = c10d.HashStore()
    initialize = pjrt.initialize_multiprocess
    started: list[_Replicas] = []

    @wraps(initialize)
    def initialize_with_threads(local_rank: int, local_world_size: int) -> None:
        from torch.testing._internal.distributed import multi_threaded_pg

        initialize(local_rank, local_world_size)
        # A default process group for each thread, as torch_xla's pjrt_backend gives on v2 and v3.
        multi_threaded_pg._install_threaded_pg()
        c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
        with joining():
            started.append(_Replicas(config))
        _number_across_hosts(started[0], config)
        # A collective here cuts the graph, which `torch_xla.compile(full_graph=True)` would refuse.
        torch_xla._XLAC._set_allow_execution = lambda allowed: None

    def divert(name: str) -> None:
        original = getattr(xm, name)

        @wraps(original)
        def collective(*args: Any, **kwargs: Any) -> Any:
            if started:
                signature(original).bind(*args, **kwargs)  # Ours pass over the arguments that they have no use for.
            if started and not hasattr(_Replicas, name):
                summary = f"xm.{name} can't run under `launch` in the emulator"
                raise GangError(Diagnosis(Cause.UNSUPPORTED_CALL, summary, "Run this script on a TPU."))
            return (getattr(started[0], name) if started else original)(*args, **kwargs)

        setattr(xm, name, collective)

    pjrt.initialize_multiprocess = initialize_with_threads
    for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute", "send", "recv"):
        divert(name)
    return lambda: started[0].finish() if started else None
