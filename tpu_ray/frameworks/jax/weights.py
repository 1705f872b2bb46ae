"""Brings existing weights onto the devices. Each host reads only what its own devices hold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tpu_ray.core.errors import InputError
from tpu_ray.frameworks.jax.state import is_key, is_weight, named_leaves, path_name, state_arrays
from tpu_ray.frameworks.protocol import TakenWeights
from tpu_ray.frameworks.stored import StoredArray, StoredArrays, as_box, require_castable


def load_into(stored: StoredArrays, like: Any, rename: Callable[[str], str | None]) -> Any:
    """A tree as `like` is. A leaf with no sharding comes back as a NumPy array."""

    def load(name: str, leaf: Any) -> Any:
        # A key is stored as its data, and a new run is to draw its own numbers.
        if is_key(leaf) or (theirs := rename(name)) is None:
            return leaf
        return _load(name, stored.find(leaf.shape, theirs), getattr(leaf, "sharding", None), leaf.dtype)

    loaded = [load(name, leaf) for name, leaf, _ in named_leaves(like)]
    return jax.tree.unflatten(jax.tree.structure(like), loaded)


def read_like(stored: StoredArrays, like: Any) -> Any:
    """NumPy arrays as they were stored, in a tree as `like` is. A random key is its data."""

    def read(name: str, leaf: Any) -> np.ndarray:
        is_data = hasattr(leaf, "dtype") and is_key(leaf)
        return stored.find(np.shape(jax.eval_shape(jax.random.key_data, leaf) if is_data else leaf), name).whole()

    return jax.tree.unflatten(jax.tree.structure(like), [read(name, leaf) for name, leaf, _ in named_leaves(like)])


def load_all(stored: StoredArrays) -> dict[str, Any]:
    """Each array as it is stored, split over all devices of the mesh in scope."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        raise InputError("Without `like`, load_weights needs a mesh: call it in warm_start, or under jax.set_mesh.")

    def sharding(shape: tuple[int, ...]) -> NamedSharding:
        lengths, axes = list(shape), [list[str]() for _ in shape]
        for axis, size in mesh.shape.items():
            if divisible := [at for at, length in enumerate(lengths) if length % size == 0]:
                axes[at := max(divisible, key=lengths.__getitem__)].append(axis)
                lengths[at] //= size
        return NamedSharding(mesh, PartitionSpec(*(tuple(own) or None for own in axes)))

    return {name: _load(name, array, sharding(array.shape), None) for name, array in stored.arrays.items()}


def take_weights(stored: StoredArrays, state: Any) -> tuple[Any, TakenWeights]:
    """The state with another run's weights in it. Each old array is freed before the next is read."""
    leaves, structure = jax.tree.flatten(state)
    names = [path_name(path) or "state" for path, _ in jax.tree.leaves_with_path(state)]
    weights = {at: array for at, array in enumerate(state_arrays(state)) if is_weight(array, leaves[at])}
    found = {at: stored.find(array.shape, array.name) for at, array in weights.items()}
    unchanged = []
    for at, array in found.items():
        leaves[at].delete()
        loaded = _load(names[at], array, leaves[at].sharding, None)
        unchanged += [names[at]] * (loaded.dtype == leaves[at].dtype)
        leaves[at] = conform(names[at], loaded, leaves[at])
    taken = TakenWeights([names[at] for at in found], unchanged)
    return jax.tree.unflatten(structure, leaves), taken


def conform_state(state: Any, shapes: Any) -> Any:
    """What `warm_start` gave, with the types and shardings that the step was compiled for."""
    given, wanted = ({name: leaf for name, leaf, _ in named_leaves(tree)} for tree in (state, shapes))
    if odd := sorted(given.keys() ^ wanted.keys()):
        how = "added" if odd[0] in given else "dropped"
        raise InputError(f"warm_start must return the whole state that it was given, but has {how} {odd[0]}.")
    leaves = [conform(name, given[name], leaf) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def conform(name: str, value: Any, like: Any) -> Any:
    if np.shape(value) != like.shape:
        raise InputError(f"warm_start gave {name} the shape {list(np.shape(value))}, not {list(like.shape)}.")
    if is_key(like):
        return jax.device_put(value, like.sharding)
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        require_castable(name, _is_float(value.dtype), _is_float(like.dtype))
        if value.dtype == like.dtype and value.sharding.is_equivalent_to(like.sharding, like.ndim):
            return value
        return jax.jit(lambda array: array.astype(like.dtype), out_shardings=like.sharding)(value)
    whole = np.asarray(value)
    if whole.ndim:
        require_castable(name, _is_float(whole.dtype), _is_float(like.dtype))
    return jax.make_array_from_callback(like.shape, like.sharding, lambda index: whole[index].astype(like.dtype))


def _load(name: str, array: StoredArray, sharding: Any, dtype: Any) -> Any:
    def cast(part: np.ndarray) -> np.ndarray:
        if dtype is None:
            return part
        require_castable(name, _is_float(part.dtype), _is_float(dtype))
        return part.astype(dtype, copy=False)

    if sharding is None:
        return cast(array.whole())
    indices = sharding.addressable_devices_indices_map(array.shape).values()
    boxes = list({as_box(index, array.shape) for index in indices})
    parts = dict(zip(boxes, map(cast, array.read(boxes)), strict=True))
    return jax.make_array_from_callback(array.shape, sharding, lambda index: parts[as_box(index or (), array.shape)])


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))
