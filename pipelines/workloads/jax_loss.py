"""The output layer and its cross entropy, a block of positions at a time, so that the logits never exist whole."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pipelines.workloads.jax_sharding import constrain, row_axes, tensor_axis_for

Gradients = tuple[jax.Array, jax.Array]
"""Of the tables and of the features."""


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def cross_entropy(
    tables: jax.Array, features: jax.Array, targets: jax.Array, weights: jax.Array, block: int
) -> jax.Array:
    """The weighted sum of the targets' losses, in nats. `tables` come from `copies_of`."""
    return _loss_and_gradients(tables, features, targets, weights, block)[0]  # The compiler drops what is not used.


def _loss_and_gradients(
    tables: jax.Array, features: jax.Array, targets: jax.Array, weights: jax.Array, block: int
) -> tuple[jax.Array, Gradients]:
    """A block's gradients are taken while its logits exist, which spares the backward pass computing them again."""
    (rows, length, width), (parts, vocab_size, _) = features.shape, tables.shape
    block, own_rows, vocab_axis = min(block, length), row_axes() if parts > 1 else None, tensor_axis_for(vocab_size)

    def add_block(of_tables: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        own, wanted, weight = inputs
        scores = jnp.einsum("dtf,dvf->dtv", own, tables, preferred_element_type=jnp.float32)
        scores = constrain(scores, own_rows, None, vocab_axis)
        # A mask fuses into the reduction, where picking by index would be a gather.
        is_wanted = wanted[..., None] == jnp.arange(vocab_size)
        log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        losses = weight * (log_total[..., 0] - jnp.sum(scores, axis=-1, where=is_wanted))
        of_scores = (weight[..., None] * (jnp.exp(scores - log_total) - is_wanted)).astype(tables.dtype)
        of_tables += jnp.einsum("dtv,dtf->dvf", of_scores, own, preferred_element_type=jnp.float32)
        return constrain(of_tables, own_rows, vocab_axis), (losses, constrain(of_scores @ tables, own_rows))

    def in_blocks(array: jax.Array) -> jax.Array:
        """[block, part, token, ...]"""
        blocks = array.reshape(rows, -1, block, *array.shape[2:]).swapaxes(0, 1)
        return blocks.reshape(len(blocks), parts, -1, *array.shape[2:])

    zeros, blocks = jnp.zeros(tables.shape, jnp.float32), tuple(map(in_blocks, (features, targets, weights)))
    of_tables, (losses, of_features) = jax.lax.scan(add_block, zeros, blocks)
    of_features = of_features.reshape(-1, rows, block, width).swapaxes(0, 1).reshape(features.shape)
    return losses.sum(), (of_tables.astype(tables.dtype), of_features)


def _scaled(_block: int, gradients: Gradients, factor: jax.Array) -> tuple[jax.Array | None, ...]:
    return *((factor * own).astype(own.dtype) for own in gradients), None, None


cross_entropy.defvjp(_loss_and_gradients, _scaled)
