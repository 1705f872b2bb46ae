"""Names a compile by all that its result depends on, so that an earlier run's can stand in for it."""

import hashlib
import os
import platform
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

import jax
import jaxlib.version
from jax.sharding import Mesh
from jaxlib.xla_client import get_topology_for_devices

_FORMAT_VERSION = 1
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_MEGACORE", "TPU_TOPOLOGY_WRAP", "TPU_TOPOLOGY_ALT")


def cache_key(programs: Iterable[str], mesh: Mesh) -> str:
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
