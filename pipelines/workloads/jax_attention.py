"""Causal attention whose memory grows with the sequence's length, not with its square."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pipelines.workloads.jax_sharding import row_parts
from pipelines.workloads.transformer_config import ATTENDED, TransformerConfig

_NO_WINDOW = 2**30


def in_blocks(function: Callable[..., jax.Array], block: int, *arrays: jax.Array) -> jax.Array:
    """`function(start, *slices)` over blocks of positions (axis 1), joined again.

    What a block computes on the way is never kept: the backward pass computes it again, a block at a time.
    """
    length = arrays[0].shape[1]
    if length <= block:
        return function(0, *arrays)

    def split(array: jax.Array) -> jax.Array:
        return array.reshape(array.shape[0], length // block, block, *array.shape[2:]).swapaxes(0, 1)

    one_block = jax.checkpoint(lambda inputs: function(*inputs), prevent_cse=False)
    results: jax.Array = jax.lax.map(one_block, (jnp.arange(0, length, block), *map(split, arrays)))
    return results.swapaxes(0, 1).reshape(results.shape[1], length, *results.shape[3:])


def rotate(heads: jax.Array, frequencies: Sequence[float], positions: jax.Array | None = None) -> jax.Array:
    """Rotary position embedding, on [row, position, head, feature]. Without `positions`, each row counts from 0."""
    places = jnp.arange(heads.shape[1], dtype=jnp.float32) if positions is None else positions.astype(jnp.float32)
    angles = places[..., None, None] * np.array(frequencies, np.float32)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def causal_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, block: int, *bounds: jax.Array
) -> jax.Array:
    """All are [row, position, head, feature]. Neighbouring heads of queries share a head of keys and values.

    `bounds`, if given, are the first and the last key that each query sees, both [row, position].
    """
    rows, length, kv_heads, features = keys.shape

    def attend(start: int | jax.Array, grouped: jax.Array, *own_bounds: jax.Array) -> jax.Array:
        scores = jnp.einsum("bqhgf,bkhf->bhgqk", grouped, keys, preferred_element_type=jnp.float32)
        if own_bounds:
            first, last = (own[:, None, None, :, None] for own in own_bounds)
            visible = (first <= jnp.arange(length)) & (jnp.arange(length) <= last)
        else:
            visible = jnp.arange(length) <= start + jnp.arange(grouped.shape[1])[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores * features**-0.5, -jnp.inf))
        return jnp.einsum("bhgqk,bkhf->bqhgf", weights.astype(values.dtype), values)

    grouped = queries.reshape(rows, queries.shape[1], kv_heads, -1, features)
    return in_blocks(attend, block, grouped, *bounds).reshape(queries.shape)


def attend_in_row(
    config: TransformerConfig,
    layer: Any,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array | None,
) -> jax.Array:
    """A token sees as many before it as its position says. On a TPU, the splash kernel does the work."""
    length = queries.shape[1]
    windows = [own if own and own < length else None for own in config.windows or (None,)]
    kinds = list(dict.fromkeys(windows))
    if (kernel := _kernel(queries, keys, positions is not None, kinds)) is not None:
        branches = [partial(kernel, window=window) for window in kinds]
        # A kernel's mask is fixed when it is compiled, and the layers are one loop.
        kind = jnp.array([kinds.index(own) for own in windows])[layer] if len(kinds) > 1 else 0
        attended: jax.Array = jax.lax.switch(kind, branches, queries, keys, values, positions)
        return attended
    bounds: tuple[jax.Array, ...] = ()
    if positions is not None:
        last = jnp.broadcast_to(jnp.arange(length), positions.shape)
        bounds = last - _reach(config, layer, positions), last
    attended = causal_attention(queries, keys, values, config.attention_block, *bounds)
    return cast(jax.Array, checkpoint_name(attended, ATTENDED))


def attend_to_cache(
    config: TransformerConfig, layer: Any, queries: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array
) -> jax.Array:
    """`keys` and `values` are whole sequences, in which the queries stand at `positions`."""
    first = positions - _reach(config, layer, positions)
    return causal_attention(queries, keys, values, config.attention_block, first, positions)


def _reach(config: TransformerConfig, layer: Any, positions: jax.Array) -> jax.Array:
    """How many tokens back each one sees."""
    if not config.windows:
        return positions
    return jnp.minimum(positions, jnp.array([own or _NO_WINDOW for own in config.windows])[layer] - 1)


def _kernel(
    queries: jax.Array, keys: jax.Array, is_packed: bool, windows: list[int | None]
) -> Callable[..., jax.Array] | None:
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or device.platform != "tpu":
        return None
    from pipelines.workloads import jax_splash  # Pallas takes a second to import.

    # Without a TPU at hand, the step is only being lowered or sized.
    if jax.default_backend() == "tpu":
        rows = len(queries) // (row_parts() if len(queries) % row_parts() == 0 else 1)
        shapes = [jax.ShapeDtypeStruct((rows, *own.shape[1:]), own.dtype) for own in (queries, keys)]
        if not all(jax_splash.compiles(*shapes, is_packed, window) for window in windows):
            return None
    return jax_splash.splash_attention
