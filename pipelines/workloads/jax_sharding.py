"""Where the transformer's activations lie on the mesh that is in scope, if there is one."""

from math import prod

import jax
import jax.numpy as jnp
from jax.experimental.shard_alike import shard_alike
from jax.sharding import PartitionSpec, get_abstract_mesh
from jax.typing import DTypeLike


def constrain(array: jax.Array, *axes: str | tuple[str, ...] | None) -> jax.Array:
    if get_abstract_mesh().empty:
        return array
    constrained: jax.Array = jax.lax.with_sharding_constraint(array, PartitionSpec(*axes))
    return constrained


def row_axes() -> tuple[str, ...]:
    return tuple(axis for axis in ("data", "fsdp") if axis in get_abstract_mesh().axis_names)


def row_parts() -> int:
    return prod(get_abstract_mesh().shape[axis] for axis in row_axes())


def tensor_parts() -> int:
    return int(get_abstract_mesh().shape.get("tensor", 1))


def tensor_axis_for(size: int) -> str | None:
    """None if there is no such axis, or it does not divide a dimension of this size."""
    return "tensor" if tensor_parts() > 1 and size % tensor_parts() == 0 else None


def by_row(activations: jax.Array, *, and_feature: bool = False) -> jax.Array:
    """Keeps rows on their own devices. Left to choose, the compiler may move activations to the sharded weights.

    With `and_feature`, the tensor axis splits what follows the position: heads, features or the vocabulary.
    """
    features = (None, tensor_axis_for(activations.shape[2])) if and_feature else ()
    return constrain(activations, row_axes(), *features)


def copies_of(table: jax.Array, dtype: DTypeLike, rows: int) -> jax.Array:
    """[part, token, feature]: the table, gathered once for each of the parts that the rows are split into.

    Each part so has a gradient of its own. They are added within a slice first, and only shards cross between slices.
    """
    sizes = get_abstract_mesh().shape if rows % row_parts() == 0 else {}
    data, fsdp = (axis if axis in sizes else None for axis in ("data", "fsdp"))
    outer, inner, vocab_axis = sizes.get("data", 1), sizes.get("fsdp", 1), tensor_axis_for(len(table))
    # Left to choose, the compiler gathers the weights and then casts them, which moves twice the bytes.
    cast = table.astype(dtype) if get_abstract_mesh().empty else shard_alike(table.astype(dtype), table)[0]
    copies = jnp.broadcast_to(cast, (outer, *table.shape))
    if outer > 1 and inner > 1:
        by_token = tensor_parts() == 1 and len(table) % inner == 0
        copies = constrain(copies, data, *((fsdp,) if by_token else (vocab_axis, fsdp)))
    copies = jnp.broadcast_to(constrain(copies, data, vocab_axis)[:, None], (outer, inner, *table.shape))
    return constrain(copies, data, fsdp, vocab_axis).reshape(-1, *table.shape)
