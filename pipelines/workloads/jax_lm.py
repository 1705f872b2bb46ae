"""The reference workload: a transformer that learns to predict a corpus's next token."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from pipelines.data.corpus import Corpus
from pipelines.workloads.jax_transformer import Transformer, weighted_loss
from pipelines.workloads.lm_config import ModelConfig
from pipelines.workloads.tensor_specs import table_spec, tensor_specs
from pipelines.workloads.tpu_flags import recipe_flags
from tpu_ray import Rows

State = dict[str, Any]


def learning_rate(config: ModelConfig) -> optax.Schedule:
    """The rate of each update, counted from 0."""
    return optax.warmup_cosine_decay_schedule(
        # Above zero, so that the first step already learns.
        init_value=config.learning_rate / (config.warmup_steps + 1),
        peak_value=config.learning_rate,
        warmup_steps=config.warmup_steps,
        decay_steps=config.warmup_steps + config.decay_steps,
        end_value=config.learning_rate * config.final_rate_fraction,
    )


def _decayed(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "scale", params)


class JaxLm:
    """The reference workload: a byte-level transformer in Flax."""

    _compiler_flags = staticmethod(recipe_flags)

    def __init__(self, model: Mapping[str, Any], corpus: Corpus) -> None:
        self.config = config = ModelConfig.from_dict(model)
        self._corpus = corpus
        self.transformer = config.transformer(corpus.vocab_size)
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(config.max_grad_norm),
            optax.adamw(learning_rate(config), b2=0.95, weight_decay=config.weight_decay, mask=_decayed),
        )

    def init(self, seed: int) -> State:
        # No weight's shape depends on the batch's, and one row can't be split over the mesh.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            token = jax.ShapeDtypeStruct((1, 1), jnp.int32)
            params = Transformer(self.transformer).lazy_init(jax.random.key(seed), token)["params"]
        return {"params": params, "opt_state": self._optimizer.init(params)}

    def partition_specs(self, state: State) -> Any:
        """The first matrix of each block is split by its outputs, and the second by its inputs."""
        layers = (None,) * self.config.scan_layers
        return tensor_specs(
            {
                "/(qkv|gate_up)/": (*layers, "fsdp", "tensor"),
                "/(attention|mlp)_out/": (*layers, "tensor", "fsdp"),
                "/(embedding|output)$": table_spec(self.transformer.vocab_size),
            }
        )

    def batch(self, rows: Rows) -> NDArray[np.int32]:
        return self._corpus.windows(rows, self.config.seq_len + 1)

    def step(self, state: State, batch: jax.Array) -> tuple[State, dict[str, Any]]:
        loss, grads = jax.value_and_grad(self._loss)(state["params"], batch)
        updates, opt_state = self._optimizer.update(grads, state["opt_state"], state["params"])
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads), "tokens": float(batch[:, 1:].size)}
        metrics["model_flops"] = len(batch) * self.config.row_flops(self._corpus.vocab_size)
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, metrics

    def evaluate(self, state: State, batch: jax.Array) -> dict[str, Any]:
        return {"loss": self._loss(state["params"], batch)}

    def _loss(self, params: Any, batch: jax.Array) -> jax.Array:
        targets = batch[:, 1:]
        return weighted_loss(self.transformer, {"params": params}, batch, jnp.full(targets.shape, 1 / targets.size))
