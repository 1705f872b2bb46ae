"""The reference transformer in Flax: RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

from itertools import accumulate

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from pipelines.workloads.jax_attention import causal_attention, in_blocks, rotate
from pipelines.workloads.lm_config import ModelConfig


def _constrain(array: jax.Array, *axes: str | tuple[str, ...] | None) -> jax.Array:
    if jax.sharding.get_abstract_mesh().empty:
        return array
    constrained: jax.Array = jax.lax.with_sharding_constraint(array, PartitionSpec(*axes))
    return constrained


def _tensor_parts() -> int:
    return int(jax.sharding.get_abstract_mesh().shape.get("tensor", 1))


def _by_row(activations: jax.Array, *, and_feature: bool = False) -> jax.Array:
    """Keeps rows on their own devices. Left to choose, the compiler may move activations to the sharded weights.

    With `and_feature`, the tensor axis splits what follows the position: heads, features or the vocabulary.
    """
    rows = tuple(axis for axis in ("data", "fsdp") if axis in jax.sharding.get_abstract_mesh().axis_names)
    is_split = and_feature and _tensor_parts() > 1 and activations.shape[2] % _tensor_parts() == 0
    return _constrain(activations, rows, *(None, "tensor") * is_split)


def _initializer(variance: float = 1.0) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(variance, "fan_in", "uniform")


def _dense(config: ModelConfig, name: str, inputs: jax.Array, features: int, variance: float) -> jax.Array:
    dense = nn.Dense(
        features, use_bias=False, dtype=config.compute_dtype, kernel_init=_initializer(variance), name=name
    )
    return _by_row(dense(_by_row(inputs, and_feature=True)))


class Fused(nn.Module):
    """Several projections of one input, stored as one matrix."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, inputs: jax.Array) -> list[jax.Array]:
        kernel = self.param("kernel", _initializer(), (inputs.shape[-1], sum(self.widths))).astype(inputs.dtype)
        cuts = list(accumulate(self.widths))[:-1]
        if _tensor_parts() == 1:
            return jnp.split(_by_row(inputs @ kernel), cuts, axis=-1)
        # An even split of the whole matrix would give some devices only queries, and others only values.
        parts = [_constrain(part, None, "tensor") for part in jnp.split(kernel, cuts, axis=-1)]
        return [_by_row(inputs @ part, and_feature=True) for part in parts]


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

        kv_width = config.num_kv_heads * config.head_width
        projected = Fused((config.width, kv_width, kv_width), name="qkv")(_norm(config, "attention_norm", stream))
        queries, keys, values = (part.reshape(*stream.shape[:2], -1, config.head_width) for part in projected)
        queries, keys = rotate(queries, config.rope_base), rotate(keys, config.rope_base)
        attended = causal_attention(queries, keys, values, config.attention_block).reshape(stream.shape)
        stream += _dense(config, "attention_out", attended, config.width, residual_variance)

        gate, up = Fused((config.mlp_width,) * 2, name="gate_up")(_norm(config, "mlp_norm", stream))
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
            if _tensor_parts() > 1 and self.vocab_size % _tensor_parts() == 0:
                weights = _constrain(weights, "tensor")
            logits = jnp.einsum("bpf,vf->bpv", features, weights, preferred_element_type=jnp.float32)
            logits = _by_row(logits, and_feature=True)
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
