"""Causal attention by JAX's splash kernel, which keeps scores in a TPU's fast memory and skips masked blocks."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import PartitionSpec, get_abstract_mesh

from pipelines.workloads.jax_sharding import row_axes, row_parts, tensor_axis_for, tensor_parts
from pipelines.workloads.transformer_config import ATTENDED

# A block is whole vector registers. MaxText's default is 512, which it uses on every generation.
_LANES, _LARGEST_BLOCK = 128, 512


def padded_length(length: int) -> int:
    return length + -length % _LANES


def block_size(length: int) -> int:
    return next(block for block in range(_LARGEST_BLOCK, 0, -_LANES) if padded_length(length) % block == 0)


def splash_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    positions: jax.Array | None,
    window: int | None,
    *,
    interpret: bool = False,
) -> jax.Array:
    """As `causal_attention`. A token sees as many before it as its position says, and at most `window` in all."""
    rows, length, heads, _ = queries.shape
    kv_heads, parts = keys.shape[2], tensor_parts()
    head_axis = tensor_axis_for(heads) if 0 in (kv_heads % parts, parts % kv_heads) else None
    if head_axis and parts > kv_heads:
        keys, values = (jnp.repeat(own, parts // kv_heads, axis=2) for own in (keys, values))
    # Tokens of one example share the place where it starts.
    starts = None if positions is None else jnp.arange(length) - positions
    attend = partial(_on_one_device, window=window, interpret=interpret)
    if not get_abstract_mesh().empty:
        # The compiler can't split a kernel, so each device is handed its own rows and heads.
        by_row = row_axes() if rows % row_parts() == 0 else None
        spec = PartitionSpec(by_row, None, head_axis)
        specs = (spec, spec, spec, PartitionSpec(by_row))
        return jax.shard_map(attend, in_specs=specs, out_specs=spec, check_vma=False)(queries, keys, values, starts)
    return attend(queries, keys, values, starts)


def _on_one_device(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    starts: jax.Array | None,
    *,
    window: int | None,
    interpret: bool = False,
) -> jax.Array:
    _, length, heads, width = queries.shape

    def padded(array: jax.Array) -> jax.Array:
        """At the end, where no real token looks."""
        return jnp.pad(array, [(0, (padded_length(length) - length) * (axis == 1)) for axis in range(array.ndim)])

    segments = None if starts is None else splash.SegmentIds(padded(starts), padded(starts))
    by_head = [padded(own).swapaxes(1, 2) for own in (queries * width**-0.5, keys, values)]
    attended: jax.Array = jax.vmap(kernel(length, heads, window, interpret))(*by_head, segments)
    return attended.swapaxes(1, 2)[:, :length]


def kernel(length: int, heads: int, window: int | None, interpret: bool = False) -> Any:
    shape, block = (padded_length(length),) * 2, block_size(length)
    mask = splash.CausalMask(shape) if window is None else splash.LocalMask(shape, (window - 1, 0), offset=0)
    blocks = splash.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=blocks, residual_checkpoint_name=ATTENDED, interpret=interpret
    )


@cache
def compiles(queries: jax.ShapeDtypeStruct, keys: jax.ShapeDtypeStruct, is_packed: bool, window: int | None) -> bool:
    """Whether this host's compiler takes the kernel for arrays of these shapes, forward and backward. Warns if not."""
    starts = jax.ShapeDtypeStruct(queries.shape[:2], jnp.int32) if is_packed else None
    gradients = jax.grad(lambda *inputs: _on_one_device(*inputs, window=window).sum(), argnums=(0, 1, 2))
    # Another thread is outside the trace and the mesh of the step.
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(lambda: jax.jit(gradients).lower(queries, keys, keys, starts).compile()).exception()
    if refusal:
        logging.getLogger("tpu_ray").warning(
            "The compiler refused the splash attention kernel, so attention runs without it, and is slower. %s: %s",
            type(refusal).__name__,
            str(refusal).strip().partition("\n")[0],
        )
    return refusal is None
