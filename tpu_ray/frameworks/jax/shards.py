"""Moves a state between the host and its devices, shard by shard. Nothing here compiles, or meets another host."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tpu_ray.frameworks.jax.state import is_key, key_data, key_data_shape
from tpu_ray.frameworks.protocol import Shard
from tpu_ray.frameworks.stored import as_box


class LocalShards:
    """Which shard of each array lies on which of this host's devices. Arrays go by their place among the leaves."""

    def __init__(self, shapes: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(shapes)
        self._plain = [key_data_shape(leaf) for leaf in self._leaves]
        self._devices: list[dict[Shard, Any]] = [
            {
                _shard(at, index, leaf): device
                for device, index in leaf.sharding.addressable_devices_indices_map(leaf.shape).items()
            }
            for at, leaf in enumerate(self._plain)
        ]

    def all(self) -> list[Shard]:
        return [shard for own in self._devices for shard in own]

    def copy(self, state: Any) -> dict[Shard, np.ndarray]:
        parts = {}
        for leaf, devices in zip(jax.tree.leaves(state), self._devices, strict=True):
            array = key_data(leaf)
            if len(devices) == 1:
                parts[next(iter(devices))] = array.addressable_data(0)
            else:
                by_device = {shard.device: shard.data for shard in array.addressable_shards}
                parts |= {shard: by_device[device] for shard, device in devices.items()}
        for part in parts.values():
            part.copy_to_host_async()
        return {shard: np.asarray(part) for shard, part in parts.items()}

    def load(self, read: Callable[[Shard], np.ndarray]) -> Any:
        def loaded(at: int) -> jax.Array:
            leaf, plain = self._leaves[at], self._plain[at]
            parts = {shard: read(shard).view(plain.dtype).reshape(shard.shape) for shard in self._devices[at]}
            array = jax.make_array_from_callback(plain.shape, plain.sharding, lambda own: parts[_shard(at, own, plain)])
            return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf) else array

        return jax.tree.unflatten(self._structure, map(loaded, range(len(self._leaves))))


def _shard(at: int, index: Any, leaf: Any) -> Shard:
    return Shard(str(at), as_box(index, leaf.shape), leaf.dtype.itemsize)
