"""The one transformer in Flax: RMSNorm, rotary positions, grouped-query attention and a gated MLP.

It is the reference model, and every Hugging Face model that is fine-tuned or served with JAX.
"""

from itertools import accumulate
from operator import getitem
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from pipelines.workloads.jax_attention import attend_in_row, attend_to_cache, rotate
from pipelines.workloads.jax_loss import cross_entropy
from pipelines.workloads.jax_sharding import by_row, constrain, copies_of, tensor_axis_for, tensor_parts
from pipelines.workloads.transformer_config import HIDDEN, PROJECTED, REMAT_POLICIES, TransformerConfig


class Cache(NamedTuple):
    """The keys and values of the tokens that came before, each [layer, slot, position, head, feature]."""

    keys: jax.Array
    values: jax.Array
    slots: jax.Array
    """Of each row. A row whose slot is past the end leaves no trace."""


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
        if tensor_parts() == 1:
            return jnp.split(by_row(inputs @ kernel), cuts, axis=-1)
        # An even split of the whole matrix would give some devices only queries, and others only values.
        parts = [constrain(part, None, "tensor") for part in jnp.split(kernel, cuts, axis=-1)]
        return [by_row(inputs @ part, and_feature=True) for part in parts]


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
        projected = self._into("qkv", ("q_proj", "k_proj", "v_proj"), by_row(_norm(config, "attention_norm")(stream)))
        attended, cache = self._attend(checkpoint_name(projected, PROJECTED), index, positions, cache)
        attended = self._back("attention_out", "o_proj", attended.reshape(*stream.shape[:2], -1))
        stream += checkpoint_name(attended, PROJECTED)
        hidden = self._into("gate_up", ("gate_proj", "up_proj"), by_row(_norm(config, "mlp_norm")(stream)))
        gate, up = checkpoint_name(hidden, HIDDEN)
        stream += self._back("mlp_out", "down_proj", nn.silu(gate) * up)
        return (by_row(stream), cache), None

    def _into(self, fused_name: str, names: tuple[str, ...], inputs: jax.Array) -> list[jax.Array]:
        config = self.config
        widths = {name: config.projections[name][1] for name in names}
        if config.is_fused:
            return Fused(tuple(widths.values()), name=fused_name)(inputs)
        return [
            by_row(Projection(config, width, name=name)(inputs), and_feature=config.is_split(name, tensor_parts()))
            for name, width in widths.items()
        ]

    def _back(self, fused_name: str, name: str, inputs: jax.Array) -> jax.Array:
        config = self.config
        # Each layer adds to the stream twice; this keeps the sum's variance independent of depth.
        variance, is_split = 1 / (2 * config.num_layers), config.is_fused or config.is_split(name, tensor_parts())
        projection = Projection(config, config.width, variance, name=fused_name if config.is_fused else name)
        return by_row(projection(by_row(inputs, and_feature=is_split)))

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
        copies = config.kv_heads_over(tensor_parts()) // config.num_kv_heads
        if positions is not None and copies > 1:
            keys, values = (by_row(jnp.repeat(own, copies, axis=2), and_feature=True) for own in (keys, values))
        if cache is None or positions is None:
            return attend_in_row(config, index, queries, keys, values, positions), None
        at = (index, cache.slots[:, None], positions)
        cache = Cache(cache.keys.at[at].set(keys), cache.values.at[at].set(values), cache.slots)
        keys, values = cache.keys[index, cache.slots], cache.values[index, cache.slots]
        return attend_to_cache(config, index, queries, keys, values, positions), cache


class Transformer(nn.Module):
    """From tokens to each one's features, which `logits` and `weighted_loss` take further."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        cache: Cache | None = None,
        tables: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        """A token sees as many before it as its position says. Without `positions`, a row is one sequence.

        `tables` are the embedding's copies, if the caller has them already.
        """
        config = self.config
        table_shape = (config.vocab_size, config.width)
        initializer = nn.initializers.variance_scaling(1.0, "fan_out", "uniform")
        table = self.param("embedding", initializer, table_shape)
        if not config.tie_embeddings:
            self.param("output", initializer, table_shape)
        if cache:
            embedded = table.astype(config.compute_dtype)[tokens]
        else:
            # A look-up in a table that fsdp splits would build the global batch's activations on every device.
            tables = copies_of(table, config.compute_dtype, len(tokens)) if tables is None else tables
            embedded = jax.vmap(getitem)(tables, tokens.reshape(len(tables), -1)).reshape(*tokens.shape, -1)
        carried = by_row(embedded * config.embedding_scale), cache

        layer: Any = Layer
        if (kept := REMAT_POLICIES[config.remat]) is not None:
            policy = jax.checkpoint_policies.save_only_these_names(*kept)
            layer = nn.remat(Layer, prevent_cse=not config.scan_layers, policy=policy)
        if config.scan_layers:
            stack = nn.scan(
                layer, variable_axes={"params": 0, "lora": 0}, split_rngs={"params": True}, in_axes=(0, nn.broadcast)
            )
            carried, _ = stack(config, name="layers")(carried, np.arange(config.num_layers), positions)
        else:
            for index in range(config.num_layers):
                carried, _ = layer(config, name=f"layer_{index}")(carried, index, positions)
        return by_row(_norm(config, "final_norm")(carried[0])), carried[1]


def logits(config: TransformerConfig, params: Any, features: jax.Array) -> jax.Array:
    table = params[config.output_table].astype(features.dtype)
    if axis := tensor_axis_for(config.vocab_size):
        table = constrain(table, axis)
    return by_row(jnp.einsum("bpf,vf->bpv", features, table, preferred_element_type=jnp.float32), and_feature=True)


def weighted_loss(
    config: TransformerConfig, variables: Any, tokens: jax.Array, weights: jax.Array, positions: jax.Array | None = None
) -> jax.Array:
    """Of each token but a row's first, given those before it: the sum in nats, with a weight for each."""
    tables = copies_of(variables["params"][config.output_table], config.compute_dtype, len(tokens))
    shared = tables if config.tie_embeddings else None
    outputs: Any = Transformer(config).apply(variables, tokens[:, :-1], positions, tables=shared)
    return cross_entropy(tables, outputs[0], tokens[:, 1:], weights, config.loss_block)
