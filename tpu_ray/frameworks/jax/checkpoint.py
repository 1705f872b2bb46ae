"""A state's arrays, written and read by all hosts together with Orbax.

This drives Orbax's handler and not its checkpointer. Committing is the store's job, and the checkpointer would leave
the other hosts at a barrier until it times out when one fails to write. Hosts meet through JAX's coordinator and never
through the devices, so nothing here compiles or can interleave with a step's collectives.
"""

import asyncio
import ctypes
import importlib.util
import itertools
import json
import os
import pathlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from tpu_ray.errors import InputError

FORMAT_VERSION = 1
SAVE_TIMEOUT_S = 3600.0

_MANIFEST = "arrays.json"
_DONE = "done"
_MOST_DIFFERENCES = 3

# Every host saves the same states in the same order, so these agree.
_save_numbers = itertools.count()


class SaveFailedElsewhere(RuntimeError):
    """Another host could not write its part. It raises the error itself."""


class StateFiles:
    """Every host makes the same calls."""

    def __init__(self, timeout_s: float = SAVE_TIMEOUT_S) -> None:
        """`timeout_s` bounds the wait for all hosts to reach a save, and then the wait for them to write it."""
        self._timeout_s = timeout_s
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start_save(self, location: str, state: Any) -> None:
        """Returns once the arrays are off the devices. No host writes before all have made this call."""
        self.wait()
        folder = _folder(location)
        leaves = {name: _as_array(leaf) for name, leaf in _named_leaves(state).items()}
        manifest = {"version": FORMAT_VERSION, "arrays": _describe(leaves)}
        # Orbax refuses arrays of size zero, and their shapes say all there is.
        arrays = {name: _key_data(leaf) for name, leaf in leaves.items() if leaf.size}
        hosts = _Hosts(self._timeout_s)
        handler = _handler()
        try:
            if not _in_bucket(folder):
                folder.mkdir(parents=True, exist_ok=True)
            writes = _start_writes(handler, folder, arrays) if arrays else []
        except Exception as error:
            hosts.report_failure(error)
            raise
        self._thread = threading.Thread(
            target=self._finish, args=(handler, folder, writes, manifest, hosts), name="checkpoint", daemon=True
        )
        self._thread.start()

    def saving(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Returns once every host's part is written. Raises the save's error, once."""
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error

    def restore(self, location: str, shapes: Any) -> Any:
        """Each host reads what its devices need, and waits for no other."""
        folder = _folder(location)
        leaves = _named_leaves(shapes)
        _check_manifest(folder, _describe(leaves))
        stored = {name: _key_data_shape(leaf) for name, leaf in leaves.items()}
        wanted = {
            name: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape)
            for name, leaf in stored.items()
            if leaf.size
        }
        arrays = _handler().restore(folder, args=ocp.args.PyTreeRestore(restore_args=wanted)) if wanted else {}
        restored = []
        for name, leaf in leaves.items():
            array = arrays[name] if leaf.size else _empty(stored[name])
            restored.append(jax.random.wrap_key_data(array, dtype=leaf.dtype) if _is_key(leaf) else array)
        return jax.tree.unflatten(jax.tree.structure(shapes), restored)

    def _finish(self, handler: Any, folder: Any, writes: list[Any], manifest: Any, hosts: "_Hosts") -> None:
        try:
            while writes:
                writes.pop().result(timeout=hosts.remaining_s())
            if jax.process_index() == 0:
                hosts.await_reports(range(1, jax.process_count()))
                # Orbax globs for the hosts' files, and only pathlib leaves a '[' in the folder's name alone.
                handler.finalize(folder if _in_bucket(folder) else pathlib.Path(folder))
                (folder / _MANIFEST).write_text(json.dumps(manifest))
                hosts.report(_DONE)
            else:
                hosts.report(_DONE)
                hosts.await_reports([0])
        except Exception as error:
            self._error = error
            hosts.report_failure(error)
        finally:
            _return_freed_memory()


class _Hosts:
    """One save's meeting of all hosts: each reports to process 0, whose own report is the outcome."""

    def __init__(self, timeout_s: float) -> None:
        self._client = ocp.multihost.get_jax_distributed_client() if jax.process_count() > 1 else None
        self._timeout_s = timeout_s
        self._reported = False
        if self._client:
            self._client.wait_at_barrier("tpu_ray/save", int(timeout_s * 1000))
        number = next(_save_numbers)
        self._prefix = f"tpu_ray/save/{number}/"
        self._deadline = time.monotonic() + timeout_s
        if self._client and jax.process_index() == 0:
            self._client.key_value_delete(f"tpu_ray/save/{number - 1}/")

    def remaining_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def report(self, outcome: str) -> None:
        if self._client and not self._reported:
            self._reported = True
            self._client.key_value_set(f"{self._prefix}{jax.process_index()}", outcome)

    def report_failure(self, error: Exception) -> None:
        echo = isinstance(error, SaveFailedElsewhere)
        self.report(str(error) if echo else f"Another host failed to save: {type(error).__name__}: {error}")

    def await_reports(self, processes: Sequence[int]) -> None:
        outcomes = [self._outcome(process) for process in processes]
        if failures := [outcome for outcome in outcomes if outcome != _DONE]:
            raise SaveFailedElsewhere(failures[0])

    def _outcome(self, process: int) -> str:
        assert self._client
        try:
            return str(self._client.blocking_key_value_get(f"{self._prefix}{process}", int(self.remaining_s() * 1000)))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            raise TimeoutError(f"Another host has not finished saving after {self._timeout_s:g} s") from None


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


def _folder(location: str) -> Any:
    if "://" not in location:
        return epath.Path(os.path.abspath(location))
    if not location.startswith("gs://"):
        raise InputError(f"Checkpoints go to a local folder or to gs://bucket/folder, not to {location}")
    if importlib.util.find_spec("gcsfs") is None:
        raise InputError(f"{location} needs the gcs extra on every host: pip install 'tpu-ray[gcs]'")
    return epath.Path(location)


def _in_bucket(folder: Any) -> bool:
    return str(folder).startswith("gs://")


def _named_leaves(tree: Any) -> dict[str, Any]:
    """Flat, so that Orbax never meets a node type that it can't rebuild."""

    def part(key: Any) -> str:
        return quote(jax.tree_util.keystr((key,), simple=True), safe="").replace(".", "%2E")

    return {".".join(["state", *map(part, path)]): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe(leaves: dict[str, Any]) -> dict[str, str]:
    return {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}


def _check_manifest(folder: Any, wanted: dict[str, str]) -> None:
    manifest = json.loads((folder / _MANIFEST).read_text())
    if manifest["version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {manifest['version']}, and this tpu_ray reads up to {FORMAT_VERSION}. "
            "Upgrade tpu_ray."
        )
    saved = manifest["arrays"]
    differences = [
        f"{name} is {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in sorted({*saved, *wanted})
        if saved.get(name) != wanted.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - _MOST_DIFFERENCES} more" if len(differences) > _MOST_DIFFERENCES else ""
        raise InputError(f"{folder} holds another kind of state: {'; '.join(differences[:_MOST_DIFFERENCES])}{more}")


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    return np.array(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))


def _is_key(leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _key_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _key_data_shape(leaf: Any) -> Any:
    if not _is_key(leaf):
        return leaf
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    spec = PartitionSpec(*leaf.sharding.spec, *[None] * (data.ndim - len(leaf.sharding.spec)))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=NamedSharding(leaf.sharding.mesh, spec))


def _empty(leaf: Any) -> jax.Array:
    shard = np.zeros(leaf.sharding.shard_shape(leaf.shape), leaf.dtype)
    return jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda _: shard)


def _return_freed_memory() -> None:
    """glibc would keep each writer thread's freed buffers, and the process would grow from save to save."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
