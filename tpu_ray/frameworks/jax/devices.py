"""Small checks and readings on started JAX devices."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_ray.core.messages import DeviceMemory


def _split_over(devices: list[jax.Device]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), "devices"), PartitionSpec("devices"))


def sum_over_devices(value: int) -> int:
    split = _split_over(jax.devices())
    values = jax.make_array_from_process_local_data(split, np.full(jax.local_device_count(), value, np.int32))
    return int(jax.jit(jnp.sum, out_shardings=NamedSharding(split.mesh, PartitionSpec()))(values))


def device_memory(rank: int) -> list[DeviceMemory]:
    readings = []
    for device in jax.local_devices():
        stats = device.memory_stats() or {}
        used, limit, peak = (stats.get(key) for key in ("bytes_in_use", "bytes_limit", "peak_bytes_in_use"))
        readings.append(DeviceMemory(rank, f"{device.platform}:{device.id}", used, limit, peak, emulated=False))
    return readings


@contextmanager
def hold_pattern(num_bytes: int) -> Iterator[list[str]]:
    devices = jax.local_devices()
    split = _split_over(devices)
    # Rows of 1024 words, so that no index outgrows 32 bits and a TPU pads nothing.
    shape = (len(devices), -(-num_bytes // 4096), 1024)

    def pattern() -> jax.Array:
        device, row, column = (jax.lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(3))
        return (row * 1024 + column + device) * np.uint32(2654435761)

    held = jax.jit(pattern, out_shardings=split)()
    try:
        intact = jax.jit(lambda found: (found == pattern()).all(axis=(1, 2)), out_shardings=split)(held)
        yield [f"{d.platform}:{d.id}" for d, good in zip(devices, np.asarray(intact), strict=True) if not good]
    finally:
        held.delete()
