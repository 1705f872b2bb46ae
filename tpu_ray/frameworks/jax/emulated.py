"""All that JAX does differently on an emulated host."""

from collections import Counter
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jaxlib import _jax

from tpu_ray.core.messages import DeviceMemory
from tpu_ray.frameworks.protocol import RuntimeConfig


def link_hosts_at(address: str) -> None:
    """Left alone, gloo looks the machine's name up and listens there, which need not be on loopback."""

    def make_client() -> Any:
        client = distributed.global_state.client
        assert client is not None
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, fail_quietly=False)


def devices_by_slice(config: RuntimeConfig) -> list[Any]:
    """CPU devices have no `slice_index`. The emulator's process ids are the ranks, turned round by a fixed amount."""
    turn = config.process_id - config.rank
    return sorted(jax.devices(), key=lambda own: (own.process_index - turn) % config.num_hosts // config.shape.hosts)


def device_memory(config: RuntimeConfig, peaks: dict[int, int]) -> list[DeviceMemory]:
    """The bytes of live arrays, against the generation's usable HBM. `peaks` keeps each device's highest reading."""
    buffers = {
        (shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    used: Counter[int] = Counter()
    for (device_id, _), num_bytes in buffers.items():
        used[device_id] += num_bytes
    readings = []
    for index, device in enumerate(jax.local_devices()):
        peaks[device.id] = max(peaks.get(device.id, 0), used[device.id])
        limit = config.shape.hbm_bytes_per_device
        readings.append(DeviceMemory(config.rank, f"cpu:{index}", used[device.id], limit, peaks[device.id], True))
    return readings
