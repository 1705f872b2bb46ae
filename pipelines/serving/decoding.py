"""Greedy decoding of the reference transformer, as one program for prompts of every length.

It shares no code with the training model, which is free to change while stored models stay as they are. Every device
runs it, with its own columns of the matrices that are split. Only the products travel, and the weights never do.
"""

from collections.abc import Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipelines.data.tokenizer import ByteTokenizer
from pipelines.serving.stored import Architecture
from pipelines.serving.weights import PER_LAYER
from tpu_ray.frameworks.jax.mesh import DATA_AXIS

Weights = dict[str, jax.Array]
Cache = tuple[jax.Array, jax.Array]
"""Keys and values, each [layer, position, head, feature]."""

PROMPT_BLOCK = 32
"""Tokens of a prompt that are read at a time."""
_NORM_EPSILON = 1e-6


def _norm(stream: jax.Array, scale: jax.Array) -> jax.Array:
    wide = stream.astype(jnp.float32)
    return (wide * (jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + _NORM_EPSILON) * scale)).astype(stream.dtype)


def _rotate(heads: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    half = heads.shape[-1] // 2
    angles = positions[:, None, None] * (base ** (-np.arange(half) / half)).astype(np.float32)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def _read(
    model: Architecture, split: Set[str], weights: Weights, cache: Cache, tokens: jax.Array, start: Any
) -> tuple[Any, Cache]:
    """Takes in the tokens from position `start` on. Gives their features, and the cache with them in it."""
    count, (_, length, kv_heads, features) = len(tokens), cache[0].shape
    positions = start + jnp.arange(count)
    visible = jnp.arange(length) <= positions[:, None]

    def layer(carried: tuple[jax.Array, Cache], inputs: tuple[jax.Array, Weights]) -> tuple[Any, None]:
        (stream, (keys, values)), (index, own) = carried, inputs

        def dense(name: str, inputs: jax.Array) -> Any:
            product = inputs @ own[name]
            return jax.lax.all_gather(product, DATA_AXIS, axis=1, tiled=True) if name in split else product

        heads = dense("qkv", _norm(stream, own["attention_scale"])).reshape(count, -1, features)
        queries, new_keys, new_values = jnp.split(heads, [model.num_heads, model.num_heads + kv_heads], axis=1)
        at = (index, start, 0, 0)
        keys = jax.lax.dynamic_update_slice(keys, _rotate(new_keys, positions, model.rope_base)[None], at)
        values = jax.lax.dynamic_update_slice(values, new_values[None], at)
        grouped = _rotate(queries, positions, model.rope_base).reshape(count, kv_heads, -1, features)
        scores = jnp.einsum("qhgf,khf->hgqk", grouped, keys[index], preferred_element_type=jnp.float32)
        shares = jax.nn.softmax(jnp.where(visible, scores * features**-0.5, -jnp.inf)).astype(stream.dtype)
        attended = jnp.einsum("hgqk,khf->qhgf", shares, values[index]).reshape(stream.shape)
        stream += dense("attention_out", attended)
        gate, up = jnp.split(dense("gate_up", _norm(stream, own["mlp_scale"])), 2, axis=-1)
        stream += dense("mlp_out", jax.nn.silu(gate) * up)
        return (stream, (keys, values)), None

    stream = weights["embedding"][tokens] * weights["embedding"].shape[1] ** 0.5
    layers = (jnp.arange(model.num_layers), {name: weights[name] for name in PER_LAYER})
    (stream, cache), _ = jax.lax.scan(layer, (stream, cache), layers)
    return _norm(stream, weights["final_scale"]), cache


def decode(
    model: Architecture, split: Set[str], weights: Weights, tokens: jax.Array, given: jax.Array, total: jax.Array
) -> jax.Array:
    """Fills `tokens` from position `given` up to `total`, or up to the end of a document.

    Its length is a multiple of PROMPT_BLOCK. What padding leaves in the cache is overwritten before it is visible.
    """
    output = weights.get("output", weights["embedding"])
    empty = jnp.zeros((model.num_layers, len(tokens), model.num_kv_heads, output.shape[1] // model.num_heads))

    def read_block(block: jax.Array, cache: Cache) -> Cache:
        start = block * PROMPT_BLOCK
        return _read(model, split, weights, cache, jax.lax.dynamic_slice(tokens, [start], [PROMPT_BLOCK]), start)[1]

    def goes_on(state: tuple[jax.Array, jax.Array, Cache]) -> jax.Array:
        tokens, known, _ = state
        return (known < total) & ((known == given) | (tokens[known - 1] != ByteTokenizer.end_of_document))

    def add_token(state: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, jax.Array, Cache]:
        tokens, known, cache = state
        features, cache = _read(model, split, weights, cache, tokens[known - 1][None], known - 1)
        logits = jnp.einsum("f,vf->v", features[0], output, preferred_element_type=jnp.float32)
        return tokens.at[known].set(jnp.argmax(logits)), known + 1, cache

    cache = jax.lax.fori_loop(0, -(-(given - 1) // PROMPT_BLOCK), read_block, (empty.astype(output.dtype),) * 2)
    return jax.lax.while_loop(goes_on, add_token, (tokens, given, cache))[0]
