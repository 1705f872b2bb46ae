"""The reference transformer in Flax: RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from pipelines.workloads.jax_attention import causal_attention, in_blocks, rotate
from pipelines.workloads.lm_config import ModelConfig
from tpu_ray.frameworks.jax.mesh import DATA_AXIS


def _constrain(array: jax.Array, *axes: str) -> jax.Array:
    if jax.sharding.get_abstract_mesh().empty:
        return array
    constrained: jax.Array = jax.lax.with_sharding_constraint(array, PartitionSpec(*axes))
    return constrained


def _by_row(activations: jax.Array) -> jax.Array:
    """Keeps rows on their own devices. Left to choose, the compiler may move activations to the sharded weights."""
    return _constrain(activations, DATA_AXIS)


def _dense(config: ModelConfig, name: str, inputs: jax.Array, features: int, variance: float = 1.0) -> jax.Array:
    initializer = nn.initializers.variance_scaling(variance, "fan_in", "uniform")
    return _by_row(
        nn.Dense(features, use_bias=False, dtype=config.compute_dtype, kernel_init=initializer, name=name)(inputs)
    )


def _norm(config: ModelConfig, name: str, inputs: jax.Array) -> jax.Array:
    return _by_row(nn.RMSNorm(dtype=config.compute_dtype, name=name)(inputs))


class Layer(nn.Module):
    """One block of attention and MLP."""

    config: ModelConfig

    @nn.compact
    def __call__(self, stream: jax.Array) -> tuple[jax.Array, None]:
        config = self.config
        # Each layer adds to the stream twice; this keeps the sum's variance independent of depth.
        residual_variance = 1 / (2 * config.num_layers)

        num_heads, num_kv_heads = config.num_heads, config.num_kv_heads
        qkv_width = (num_heads + 2 * num_kv_heads) * config.head_width
        heads = _dense(config, "qkv", _norm(config, "attention_norm", stream), qkv_width)
        heads = heads.reshape(*stream.shape[:2], -1, config.head_width)
        queries, keys, values = jnp.split(heads, [num_heads, num_heads + num_kv_heads], axis=2)
        queries, keys = rotate(queries, config.rope_base), rotate(keys, config.rope_base)
        attended = _by_row(causal_attention(queries, keys, values, config.attention_block).reshape(stream.shape))
        stream += _dense(config, "attention_out", attended, config.width, residual_variance)

        gate_up = _dense(config, "gate_up", _norm(config, "mlp_norm", stream), 2 * config.mlp_width)
        gate, up = jnp.split(gate_up, 2, axis=-1)
        stream += _dense(config, "mlp_out", nn.silu(gate) * up, config.width, residual_variance)
        return _by_row(stream), None


class Transformer(nn.Module):
    """The whole model, from tokens to logits."""

    config: ModelConfig
    vocab_size: int

    @nn.compact
    def __call__(self, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        """The loss of each target in nats, given the tokens up to its position. All three are [row, position]."""
        config = self.config
        table_shape = (self.vocab_size, config.width)
        initializer = nn.initializers.variance_scaling(1.0, "fan_out", "uniform")
        embedding = self.param("embedding", initializer, table_shape)
        output = embedding if config.tie_embeddings else self.param("output", initializer, table_shape)

        # Gathered whole: a look-up in a sharded table would build the global batch's activations on every device.
        table = _constrain(embedding.astype(config.compute_dtype))
        stream = self._layers(_by_row(table[tokens] * config.width**0.5))

        def losses(_start: int | jax.Array, features: jax.Array, wanted: jax.Array) -> jax.Array:
            weights = output.astype(features.dtype)
            logits = _by_row(jnp.einsum("bpf,vf->bpv", features, weights, preferred_element_type=jnp.float32))
            # A mask fuses into the reduction; picking by index would cost a scatter in the backward pass.
            is_wanted = wanted[..., None] == jnp.arange(self.vocab_size)
            return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_wanted)

        return in_blocks(losses, config.loss_block, _norm(config, "final_norm", stream), targets)

    def _layers(self, stream: jax.Array) -> jax.Array:
        config = self.config
        layer = nn.remat(Layer, prevent_cse=not config.scan_layers) if config.remat else Layer
        if config.scan_layers:
            stack = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=config.num_layers)
            stream, _ = stack(config, name="layers")(stream)
        else:
            for index in range(config.num_layers):
                stream, _ = layer(config, name=f"layer_{index}")(stream)
        return stream
