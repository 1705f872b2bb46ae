"""A number for each array that changes if any bit of it does, however the array is sharded."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_ray.frameworks.jax.executables import Pending
from tpu_ray.frameworks.jax.programs import Programs

_ODD = np.uint32(2654435761)


def _words(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    # Widening loses nothing.
    return jax.lax.bitcast_convert_type(array.astype(jnp.float32) if array.dtype.itemsize < 4 else array, jnp.uint32)


@jax.jit  # Arrays of one shape are then traced once.
def _checksum(array: jax.Array) -> jax.Array:
    words = _words(array)
    position = jnp.zeros_like(words)
    for axis in range(words.ndim):
        position = (position + jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)) * _ODD
    # Odd weights lose no bit, and a sum that wraps round does not depend on the order of its terms.
    return jnp.sum((words ^ (words >> 16)) * (2 * position + 1), dtype=jnp.uint32)


def checksums(state: Any) -> jax.Array:
    return jnp.asarray([_checksum(leaf) for leaf in jax.tree.leaves(state)], jnp.uint32)


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all() if jnp.issubdtype(array.dtype, jnp.inexact) else jnp.bool(True)


def _check_state(state: Any) -> jax.Array:
    """Two rows: the checksums, and whether each array is finite."""
    return jnp.stack([checksums(state), jnp.asarray(list(map(_is_finite, jax.tree.leaves(state))), jnp.uint32)])


def checksum_program(programs: Programs) -> Pending:
    """It runs none of the user's code, so this file and the state's layout name it without a trace."""
    state = programs.state
    return Pending(
        f"{jax.tree.leaves(state)}\n{Path(__file__).read_text()}",
        jax.tree.structure(((state,), {})),
        jax.tree.structure(0),
        partial(programs.lower, _check_state, state, out_shardings=programs.replicated),
    )
