"""The one transformer in Flax: RMSNorm, rotary positions, grouped-query attention and a gated MLP.

It is the reference model, and every Hugging Face model that is fine-tuned or served with JAX.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from pipelines.workloads.jax_attention import causal_attention, in_blocks, rotate
from pipelines.workloads.transformer_config import TransformerConfig

_NO_WINDOW = 2**30


class Cache(NamedTuple):
    """The keys and values of the tokens that came before, each [layer, slot, position, head, feature]."""

    keys: jax.Array
    values: jax.Array
    slots: jax.Array
    """Of each row. A row whose slot is past the end leaves no trace."""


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


class Projection(nn.Module):
    """A matrix, with its bias if it has one, and its low-rank update if the collection `lora` has one."""

    config: TransformerConfig
    features: int
    variance: float = 1.0

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        dtype = inputs.dtype
        kernel = self.param("kernel", _initializer(self.variance), (inputs.shape[-1], self.features))
        outputs = inputs @ kernel.astype(dtype)
        if self.name in self.config.biases:
            outputs += self.param("bias", nn.initializers.zeros, (self.features,)).astype(dtype)
        if self.has_variable("lora", "a"):
            own = self.variables["lora"]
            outputs += (inputs @ own["a"].astype(dtype) * self.config.lora_scale) @ own["b"].astype(dtype)
        return outputs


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


def _norm(config: TransformerConfig, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(config.norm_epsilon, config.compute_dtype, name=name)


class Layer(nn.Module):
    """One block of attention and MLP."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self, carried: tuple[jax.Array, Cache | None], index: Any, positions: jax.Array | None
    ) -> tuple[tuple[jax.Array, Cache | None], None]:
        config, (stream, cache) = self.config, carried
        projected = self._into("qkv", ("q_proj", "k_proj", "v_proj"), _by_row(_norm(config, "attention_norm")(stream)))
        attended, cache = self._attend(projected, index, positions, cache)
        stream += self._back("attention_out", "o_proj", attended.reshape(*stream.shape[:2], -1))
        gate, up = self._into("gate_up", ("gate_proj", "up_proj"), _by_row(_norm(config, "mlp_norm")(stream)))
        stream += self._back("mlp_out", "down_proj", nn.silu(gate) * up)
        return (_by_row(stream), cache), None

    def _into(self, fused_name: str, names: tuple[str, ...], inputs: jax.Array) -> list[jax.Array]:
        config = self.config
        widths = {name: config.projections[name][1] for name in names}
        if config.is_fused:
            return Fused(tuple(widths.values()), name=fused_name)(inputs)
        return [
            _by_row(Projection(config, width, name=name)(inputs), and_feature=config.is_split(name, _tensor_parts()))
            for name, width in widths.items()
        ]

    def _back(self, fused_name: str, name: str, inputs: jax.Array) -> jax.Array:
        config = self.config
        # Each layer adds to the stream twice; this keeps the sum's variance independent of depth.
        variance, is_split = 1 / (2 * config.num_layers), config.is_fused or config.is_split(name, _tensor_parts())
        projection = Projection(config, config.width, variance, name=fused_name if config.is_fused else name)
        return _by_row(projection(_by_row(inputs, and_feature=is_split)))

    def _attend(
        self, projected: list[jax.Array], index: Any, positions: jax.Array | None, cache: Cache | None
    ) -> tuple[jax.Array, Cache | None]:
        config = self.config
        queries, keys, values = (part.reshape(*part.shape[:2], -1, config.head_width) for part in projected)
        if config.norms_heads:
            queries, keys = _norm(config, "q_norm")(queries), _norm(config, "k_norm")(keys)
        queries, keys = (rotate(heads, config.frequencies, positions) for heads in (queries, keys))
        if config.rotary_scale != 1:
            queries *= config.rotary_scale**2
        if positions is None:
            return causal_attention(queries, keys, values, config.attention_block), None

        if (copies := config.kv_heads_over(_tensor_parts()) // config.num_kv_heads) > 1:
            keys, values = (_by_row(jnp.repeat(own, copies, axis=2), and_feature=True) for own in (keys, values))
        last = positions if cache else jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
        reach = positions
        if config.windows:
            reach = jnp.minimum(reach, jnp.array([own or _NO_WINDOW for own in config.windows])[index] - 1)
        if cache:
            at = (index, cache.slots[:, None], positions)
            cache = Cache(cache.keys.at[at].set(keys), cache.values.at[at].set(values), cache.slots)
            keys, values = cache.keys[index, cache.slots], cache.values[index, cache.slots]
        return causal_attention(queries, keys, values, config.attention_block, last - reach, last), cache


class Transformer(nn.Module):
    """From tokens to each one's features, which `logits` and `token_losses` take further."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self, tokens: jax.Array, positions: jax.Array | None = None, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        """A token sees as many before it as its position says. Without `positions`, a row is one sequence."""
        config = self.config
        table_shape = (config.vocab_size, config.width)
        initializer = nn.initializers.variance_scaling(1.0, "fan_out", "uniform")
        table = self.param("embedding", initializer, table_shape).astype(config.compute_dtype)
        if not config.tie_embeddings:
            self.param("output", initializer, table_shape)
        if not cache:
            # Gathered whole: a look-up in a sharded table would build the global batch's activations on every device.
            table = _constrain(table)
        carried = _by_row(table[tokens] * config.embedding_scale), cache

        layer = nn.remat(Layer, prevent_cse=not config.scan_layers) if config.remat else Layer
        if config.scan_layers:
            stack = nn.scan(
                layer, variable_axes={"params": 0, "lora": 0}, split_rngs={"params": True}, in_axes=(0, nn.broadcast)
            )
            carried, _ = stack(config, name="layers")(carried, np.arange(config.num_layers), positions)
        else:
            for index in range(config.num_layers):
                carried, _ = layer(config, name=f"layer_{index}")(carried, index, positions)
        return _by_row(_norm(config, "final_norm")(carried[0])), carried[1]


def logits(config: TransformerConfig, params: Any, features: jax.Array) -> jax.Array:
    weights = params["embedding" if config.tie_embeddings else "output"].astype(features.dtype)
    if _tensor_parts() > 1 and config.vocab_size % _tensor_parts() == 0:
        weights = _constrain(weights, "tensor")
    return _by_row(jnp.einsum("bpf,vf->bpv", features, weights, preferred_element_type=jnp.float32), and_feature=True)


def token_losses(
    config: TransformerConfig, variables: Any, tokens: jax.Array, targets: jax.Array, positions: jax.Array | None = None
) -> jax.Array:
    """The loss of each target in nats, given the tokens up to its position. All are [row, position]."""

    def losses(_start: int | jax.Array, features: jax.Array, wanted: jax.Array) -> jax.Array:
        scores = logits(config, variables["params"], features)
        # A mask fuses into the reduction; picking by index would cost a scatter in the backward pass.
        is_wanted = wanted[..., None] == jnp.arange(config.vocab_size)
        return jax.nn.logsumexp(scores, axis=-1) - jnp.sum(scores, axis=-1, where=is_wanted)

    outputs: Any = Transformer(config).apply(variables, tokens, positions)
    return in_blocks(losses, config.loss_block, outputs[0], targets)
