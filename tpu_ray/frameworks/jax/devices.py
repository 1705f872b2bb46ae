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
    return [_reading(rank, device) for device in jax.local_devices()]


def _reading(rank: int, device: jax.Device) -> DeviceMemory:
    """A TPU counts a program's scratch as reserved and not as in use, though it may fill most of the device."""
    stats = device.memory_stats() or {}
    used, peak = (
        stats[f"{which}_in_use"] + stats.get(f"{which}_reserved", 0) if f"{which}_in_use" in stats else None
        for which in ("bytes", "peak_bytes")
    )
    limit, reserved = stats.get("bytes_limit"), stats.get("bytes_reserved")
    if peak and limit:
        peak = min(peak, limit)  # The two peaks need not have come at the same time.
    name = f"{device.platform}:{device.id}"
    return DeviceMemory(rank, name, used, limit, peak, emulated=False, bytes_reserved=reserved)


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
