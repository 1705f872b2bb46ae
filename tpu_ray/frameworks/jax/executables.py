"""Turns lowered programs into executables, and those into bytes that spare any host the compile."""

import hashlib
import logging
import os
import pickle
import platform
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import jax
import jaxlib.version
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh
from jaxlib.xla_client import get_topology_for_devices

from tpu_ray.frameworks.jax.flags import compile_with

Key = tuple[str, str]
Needs = dict[Key, int | None]
"""Bytes on each device."""

_FORMAT_VERSION = 1
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_MEGACORE", "TPU_TOPOLOGY_WRAP", "TPU_TOPOLOGY_ALT")


class Pending(NamedTuple):
    """A program that has yet to be compiled or loaded."""

    description: str
    """All that decides what it compiles to."""
    in_tree: Any
    out_tree: Any
    lower: Callable[[], jax.stages.Lowered]
    """Not called if the cache has the executable."""
    flags: Mapping[str, str] = {}


class Executables:
    """This host's compiled programs, by kind and batch shapes."""

    def __init__(self, devices: list[jax.Device]) -> None:
        self.ready: dict[Key, jax.stages.Compiled] = {}
        self._devices = devices
        self._pending: dict[Key, Pending] = {}
        # Only a fresh compile can be serialized, so loaded ones are passed on as they came.
        self._serialized: dict[Key, tuple[bytes, Any, Any]] = {}
        self._just_compiled: Needs = {}

    def knows(self, key: Key) -> bool:
        return key in self.ready or key in self._pending or key in self._serialized

    def add(self, key: Key, lowered: jax.stages.Lowered, flags: Mapping[str, str] | None = None) -> str:
        """Returns its text."""
        text = lowered.as_text()
        # The text does not tell one kind of random key from another.
        dtypes = [str(result.dtype) for result in jax.tree.leaves(lowered.out_info)]
        description = f"{dtypes} {flags}\n{text}"
        self.add_unlowered(key, Pending(description, lowered.in_tree, lowered.out_tree, lambda: lowered, flags or {}))
        return text

    def add_unlowered(self, key: Key, program: Pending) -> None:
        self._pending[key] = program

    def describe_pending(self) -> list[str]:
        return [f"{key} {program.description}" for key, program in self._pending.items()]

    def build(self, cached: bytes | None) -> Needs:
        """Makes all that were added ready."""
        pending, self._pending, self._just_compiled = self._pending, {}, {}
        if cached:
            try:
                return self._load_cached(pending, cached)
            except Exception as error:
                logging.getLogger("tpu_ray").warning("Compiling, since the cached program did not load: %s", error)
        for key, program in pending.items():
            self._serialized.pop(key, None)
            compiled = self.ready[key] = compile_with(program.lower(), program.flags)
            analysis = compiled.memory_analysis()
            self._just_compiled[key] = int(analysis.peak_memory_in_bytes) if analysis else None
        return self._just_compiled

    def cache_entry(self) -> bytes | None:
        """Without tree structures, which may hold the user's objects: a later run has its own from lowering."""
        entry = {key: (self._serialize(key)[0], need) for key, need in self._just_compiled.items()}
        return pickle.dumps(entry) if entry else None

    def export(self) -> bytes:
        # In one pickle: tree structures that hold functions are equal only if these are the same objects.
        return bytes(cloudpickle.dumps({key: self._serialize(key) for key in self.ready | self._serialized}))

    def load(self, exported: bytes, later: Key) -> None:
        """`later` is left for `get`, since it may never be needed."""
        programs = pickle.loads(exported)
        self._serialized[later] = programs.pop(later)
        for key, serialized in programs.items():
            self._load(key, serialized)

    def get(self, key: Key) -> jax.stages.Compiled:
        if key not in self.ready:
            self._load(key, self._serialized[key])
        return self.ready[key]

    def _load_cached(self, pending: dict[Key, Pending], cached: bytes) -> Needs:
        entry = pickle.loads(cached)
        for key, program in pending.items():
            self._load(key, (entry[key][0], program.in_tree, program.out_tree))
        return {key: entry[key][1] for key in pending}

    def _load(self, key: Key, serialized: tuple[bytes, Any, Any]) -> None:
        self.ready[key] = deserialize_and_load(*serialized, None, self._devices)
        self._serialized[key] = serialized

    def _serialize(self, key: Key) -> tuple[bytes, Any, Any]:
        if key not in self._serialized:
            if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
                raise RuntimeError("JAX's persistent cache is on, and an executable from it breaks when serialized.")
            self._serialized[key] = serialize(self.ready[key])
        return self._serialized[key]


def cache_key(programs: Iterable[str], mesh: Mesh) -> str:
    """Of all that a compile's result depends on, so that an earlier run's can stand in for it."""
    client = mesh.devices.flat[0].client
    facts = [
        (_FORMAT_VERSION, jax.__version__, jaxlib.version.__version__, client.platform, client.platform_version),
        [os.environ.get(name) for name in _COMPILER_VARIABLES],
        sorted(item for item in jax.config.values.items() if isinstance(item[1], int | float | str | Enum)),
        # On a TPU, a device's repr has its process and its place on the torus.
        [(repr(device), device.device_kind) for device in mesh.devices.flat],
        _instruction_set() if client.platform == "cpu" else _topology(mesh),
        *programs,
    ]
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(f"{fact}\0".encode())
    return digest.hexdigest()


def _topology(mesh: Mesh) -> object:
    try:
        return get_topology_for_devices(list(mesh.devices.flat)).fingerprint()
    except jax.errors.JaxRuntimeError:  # Not every backend can describe it.
        return None


def _instruction_set() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.machine())
