"""A state's arrays, written and read by all hosts together with Orbax.

This drives Orbax's handler and not its checkpointer. Committing is the store's job, and the checkpointer would leave
the other hosts at a barrier until it times out when one fails to write.
"""

import asyncio
import ctypes
import itertools
import json
import os
import pathlib
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from tpu_ray.core.files import Folder, is_remote
from tpu_ray.frameworks.checkpointer import (
    JAX_FORMAT_VERSION,
    JAX_MANIFEST,
    SAVE_TIMEOUT_S,
    BackgroundSave,
    array_kind,
    failure_for_others,
    manifest_arrays,
    require_same_arrays,
)
from tpu_ray.frameworks.jax.state import is_key, key_data, key_data_shape
from tpu_ray.frameworks.protocol import SaveFailedElsewhere

_DONE = "done"

# Every host saves the same states in the same order, so these agree.
_save_numbers = itertools.count()


class SaveBarrier:
    """Begins once all hosts are here. Each then reports to process 0, whose own report is the outcome.

    They meet at JAX's coordinator and never on the devices, so nothing compiles, or comes between a step's collectives.
    """

    def __init__(self, timeout_s: float) -> None:
        self._client = ocp.multihost.get_jax_distributed_client() if jax.process_count() > 1 else None
        self._timeout_s = timeout_s
        self._reported = False
        if self._client:
            with self._deadline_means("reached the save"):
                self._client.wait_at_barrier("tpu_ray/save", int(timeout_s * 1000))
        number = next(_save_numbers)
        self._prefix = f"tpu_ray/save/{number}/"
        self._deadline = time.monotonic() + timeout_s
        if self._client and jax.process_index() == 0:
            self._client.key_value_delete(f"tpu_ray/save/{number - 1}/")

    def remaining_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def report(self, outcome: str = _DONE) -> None:
        if self._client and not self._reported:
            self._reported = True
            self._client.key_value_set(f"{self._prefix}{jax.process_index()}", outcome)

    def report_failure(self, error: Exception) -> None:
        secondary = isinstance(error, SaveFailedElsewhere)
        self.report(str(error) if secondary else failure_for_others(error))

    def await_reports(self, processes: Sequence[int]) -> None:
        outcomes = [self._outcome(process) for process in processes]
        if failures := [outcome for outcome in outcomes if outcome != _DONE]:
            raise SaveFailedElsewhere(failures[0])

    def _outcome(self, process: int) -> str:
        assert self._client
        with self._deadline_means("finished saving"):
            return str(self._client.blocking_key_value_get(f"{self._prefix}{process}", int(self.remaining_s() * 1000)))

    @contextmanager
    def _deadline_means(self, what: str) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            raise TimeoutError(f"Not every host has {what} after {self._timeout_s:g} s") from error


class JaxCheckpointer(BackgroundSave):
    """Every host makes the same calls."""

    def __init__(self, timeout_s: float = SAVE_TIMEOUT_S) -> None:
        """`timeout_s` bounds the wait for all hosts to reach a save, and then the wait for them to write it."""
        self._timeout_s = timeout_s
        super().__init__()

    def start_save(self, location: str, state: Any) -> None:
        """Returns once the arrays are off the devices. No host writes before all have made this call."""
        self.wait()
        folder = _folder(location)
        leaves = {name: _as_array(leaf) for name, leaf in _named_leaves(state).items()}
        manifest = {"version": JAX_FORMAT_VERSION, "arrays": _describe(leaves)}
        # Orbax refuses arrays of size zero, and their shapes say all there is.
        arrays = {name: key_data(leaf) for name, leaf in leaves.items() if leaf.size}
        barrier = SaveBarrier(self._timeout_s)
        handler = _handler()
        try:
            if not is_remote(location):
                folder.mkdir(parents=True, exist_ok=True)
            writes = _start_writes(handler, folder, arrays) if arrays else []
        except Exception as error:
            barrier.report_failure(error)
            raise
        self._in_background(self._finish, handler, folder, writes, manifest, barrier)

    def restore(self, location: str, shapes: Any) -> Any:
        """Each host reads what its devices need, and waits for no other."""
        folder = _folder(location)
        leaves = _named_leaves(shapes)
        _check_manifest(folder, _describe(leaves))
        stored = {name: key_data_shape(leaf) for name, leaf in leaves.items()}
        wanted = {
            name: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape)
            for name, leaf in stored.items()
            if leaf.size
        }
        arrays = _handler().restore(folder, args=ocp.args.PyTreeRestore(restore_args=wanted)) if wanted else {}
        restored = []
        for name, leaf in leaves.items():
            array = arrays[name] if leaf.size else _empty(stored[name])
            restored.append(jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf) else array)
        return jax.tree.unflatten(jax.tree.structure(shapes), restored)

    def _finish(self, handler: Any, folder: Any, writes: list[Any], manifest: Any, barrier: SaveBarrier) -> None:
        try:
            while writes:
                writes.pop().result(timeout=barrier.remaining_s())
            if jax.process_index() == 0:
                barrier.await_reports(range(1, jax.process_count()))
                # Orbax globs for the hosts' files, and only pathlib leaves a '[' in the folder's name alone.
                handler.finalize(folder if is_remote(str(folder)) else pathlib.Path(folder))
                (folder / JAX_MANIFEST).write_text(json.dumps(manifest))
                barrier.report()
            else:
                barrier.report()
                barrier.await_reports([0])
        except Exception as error:
            self._error = _as_storage_error(error, folder)
            barrier.report_failure(self._error)
        finally:
            _return_freed_memory()


def _handler() -> Any:
    # Splitting a replicated array's write between its replicas would compile a slice for each shape.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False, enable_write_sharding_file=False)
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    # Weights hardly compress, and trying takes CPU time from the input pipeline.
    base = ocp.BasePyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, handler_impl=base)


def _start_writes(handler: Any, folder: Any, arrays: dict[str, Any]) -> list[Any]:
    # The calling thread may have an event loop running already.
    with ThreadPoolExecutor(1) as pool:
        return list(pool.submit(asyncio.run, handler.async_save(folder, args=ocp.args.PyTreeSave(arrays))).result())


def _as_storage_error(error: Exception, folder: Any) -> Exception:
    """Tensorstore calls a full disk RESOURCE_EXHAUSTED, which would read as a device out of memory."""
    status = re.match(r"([A-Z_]+): (.*?)(?: \[\w[\w ]*='|$)", str(error), re.S)
    if not isinstance(error, ValueError) or not status:
        return error
    code = re.search(r"os_error_code='(\d+)'", str(error))
    if code:
        return OSError(int(code[1]), os.strerror(int(code[1])), str(folder))
    return OSError(status[2] if status[1] == "RESOURCE_EXHAUSTED" else f"{status[1]}: {status[2]}")


def _folder(location: str) -> Any:
    """As Orbax takes it."""
    return epath.Path(Folder(location).location)


def _named_leaves(tree: Any) -> dict[str, Any]:
    """Flat, so that Orbax never meets a node type that it can't rebuild."""

    def part(key: Any) -> str:
        return quote(jax.tree_util.keystr((key,), simple=True), safe="").replace(".", "%2E")

    return {".".join(["state", *map(part, path)]): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe(leaves: dict[str, Any]) -> dict[str, str]:
    return {name: array_kind(leaf.dtype, leaf.shape) for name, leaf in leaves.items()}


def _check_manifest(folder: Any, wanted: dict[str, str]) -> None:
    saved = manifest_arrays(folder, (folder / JAX_MANIFEST).read_bytes())
    require_same_arrays(str(folder), saved, wanted)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    return np.array(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))


def _empty(leaf: Any) -> jax.Array:
    shard = np.zeros(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda _: shard)


def _return_freed_memory() -> None:
    """glibc would keep each writer thread's freed buffers, so the process would stay at its peak size."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
