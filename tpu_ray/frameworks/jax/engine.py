"""Runs a JAX workload on the whole slice."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpu_ray.frameworks.batches import describe_batch
from tpu_ray.frameworks.checkpointer import is_hyperparameter
from tpu_ray.frameworks.jax.checkpoint import JaxCheckpointer
from tpu_ray.frameworks.jax.checksums import checksum_program
from tpu_ray.frameworks.jax.executables import Executables, Key, cache_key
from tpu_ray.frameworks.jax.programs import Programs
from tpu_ray.frameworks.jax.shards import LocalShards
from tpu_ray.frameworks.jax.state import key_data, path_name
from tpu_ray.frameworks.jax.weights import conform_state, take_weights
from tpu_ray.frameworks.protocol import Pieces, Shard, TakenWeights
from tpu_ray.frameworks.stored import StoredArrays
from tpu_ray.slices.layout import Layout, PlacedArray
from tpu_ray.workload import Workload, optional_method

_INIT, _CHECKSUMS = ("init", ""), ("checksums", "")


def _key(kind: str, batch: Any) -> Key:
    return kind, describe_batch(batch)


class JaxEngine:
    """The `Engine` for JAX: the state, and compiled programs that act on it."""

    def __init__(
        self, workload: Workload, layout: Layout, devices: Sequence[Any], *, seed: int, batch_size: int
    ) -> None:
        self._programs = Programs(workload, layout, devices, seed=seed, batch_size=batch_size)
        self._workload, self._batch_size = workload, batch_size
        owned = self._programs.by_row.addressable_devices_indices_map((batch_size,)).values()
        self.rows = tuple(sorted({row for index in owned if index for row in range(batch_size)[index[0]]}))
        self._executables = Executables(list(self._programs.mesh.devices.flat))
        self._checkpointer = JaxCheckpointer()
        self._state: Any = None
        self._non_finite: list[str] = []

    @property
    def state(self) -> Any:
        return self._state

    def placed_arrays(self) -> list[PlacedArray]:
        return self._programs.placed

    def constant_bytes(self) -> int:
        return self._programs.constant_bytes()

    def program(self, kind: str, batch: Any) -> str:
        self._programs.trace_init()
        lowered = self._programs.lower_step(batch) if kind == "step" else self._programs.lower_evaluate(batch)
        for name, value in (lowered.out_info[1] if kind == "step" else lowered.out_info).items():
            if value.size != 1:
                raise TypeError(f"The metric {name!r} must be one number, but has shape {value.shape}.")
        return self._executables.add(_key(kind, batch), lowered, self._programs.flags)

    def cache_key(self, kind: str, batch: Any) -> str | None:
        self._lower_state_programs()
        return cache_key(self._executables.describe_pending(), self._programs.mesh)

    def compile(self, kind: str, batch: Any, cached: bytes | None = None) -> int | None:
        self._lower_state_programs()
        return self._executables.build(cached)[_key(kind, batch)]

    def cache_entry(self) -> bytes | None:
        return self._executables.cache_entry()

    def has_compiled(self, kind: str, batch: Any) -> bool:
        return _key(kind, batch) in self._executables.ready

    def export_compiled(self) -> bytes:
        return self._executables.export()

    def import_compiled(self, exported: bytes) -> None:
        self._executables.load(exported, later=_INIT)
        checks = self._executables.ready[_CHECKSUMS]
        self._programs.state = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            checks.args_info[0][0],
            checks.input_shardings[0][0],
        )

    def initialize(self) -> None:
        self._state = self._executables.get(_INIT)()

    def warm_start(self) -> bool:
        if warm_start := optional_method(self._workload, "warm_start"):
            self._programs.trace_init()
            with jax.set_mesh(self._programs.mesh):
                self._state = warm_start(self._state)
            self._state = conform_state(self._state, self._programs.state)
        return warm_start is not None

    def take_weights(self, stored: StoredArrays) -> TakenWeights:
        self._state, taken = take_weights(stored, self._state)
        return taken

    def dispatch(self, kind: str, batch: Any) -> Callable[[], dict[str, float]]:
        compiled = self._executables.ready[_key(kind, batch)]
        if kind == "step":
            self._state, metrics = compiled(self._state, jax.tree.map(self._shard_batch, batch))
        else:
            metrics = compiled(self._state, jax.tree.map(self._shard_batch, batch))
        for value in metrics.values():
            value.copy_to_host_async()
        return lambda: {name: float(np.asarray(value).item()) for name, value in metrics.items()}

    def checksums(self) -> dict[str, int]:
        values, finite = np.asarray(self._executables.ready[_CHECKSUMS](self._state).addressable_data(0))
        names = list(self._named_leaves())
        self._non_finite = [name for name, is_finite in zip(names, finite, strict=True) if not is_finite]
        return dict(zip(names, values.tolist(), strict=True))

    def non_finite(self) -> list[str]:
        return self._non_finite

    def reset_hyperparameters(self) -> None:
        leaves, structure = jax.tree.flatten(self._state)
        names = self._named_leaves()
        if positions := [at for at, name in enumerate(names) if is_hyperparameter(name) and not leaves[at].ndim]:
            for at, value in zip(positions, self._programs.initial_values(positions), strict=True):
                leaves[at] = value
            self._state = jax.tree.unflatten(structure, leaves)

    def pieces(self, name: str) -> Pieces:
        array = key_data(self._named_leaves()[name])
        parts = [(shard.index, np.asarray(shard.data)) for shard in array.addressable_shards if shard.replica_id == 0]
        return Pieces(array.shape, parts)

    def export(self, folder: Path | None) -> None:
        def gathered(leaf: jax.Array) -> np.ndarray | None:
            leaf = key_data(leaf)
            is_here = leaf.is_fully_replicated or leaf.is_fully_addressable
            whole = leaf if is_here else multihost_utils.process_allgather(leaf, tiled=True)
            return np.asarray(whole) if folder else None

        state = jax.tree.map(gathered, self._state)
        if folder:
            self._workload.export(state, folder)  # type: ignore[attr-defined]

    def shards(self) -> list[Shard]:
        return self._shards.all()

    def copy_shards(self) -> tuple[dict[Shard, np.ndarray], bytes]:
        return self._shards.copy(self._state), b""

    def load_shards(self, read: Callable[[Shard], np.ndarray], values: bytes) -> None:
        self._state = None
        self._state = self._shards.load(read)

    def start_save(self, location: str) -> None:
        self._checkpointer.start_save(location, self._state)

    def saving(self) -> bool:
        return self._checkpointer.saving()

    def wait_for_save(self) -> None:
        self._checkpointer.wait()

    def restore(self, location: str) -> None:
        self._state = None
        self._state = self._checkpointer.restore(location, self._programs.state)

    @cached_property
    def _shards(self) -> LocalShards:
        return LocalShards(self._programs.state)

    def _lower_state_programs(self) -> None:
        programs, executables = self._programs, self._executables
        if not executables.knows(_INIT):
            executables.add(_INIT, programs.lower_init())
            executables.add_unlowered(_CHECKSUMS, checksum_program(programs))

    def _shard_batch(self, rows: np.ndarray) -> Any:
        """At a third of the cost of `make_array_from_process_local_data`, which finds the rows anew every time."""

        def of_device(index: Any) -> np.ndarray:
            start, stop, _ = index[0].indices(self._batch_size)
            first = bisect_left(self.rows, start)
            return rows[first : first + stop - start]

        return jax.make_array_from_callback((self._batch_size, *rows.shape[1:]), self._programs.by_row, of_device)

    def _named_leaves(self) -> dict[str, jax.Array]:
        return {path_name(path) or "state": leaf for path, leaf in jax.tree.leaves_with_path(self._state)}
