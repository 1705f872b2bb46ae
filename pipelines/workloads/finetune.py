"""Fine-tunes a Llama, Mistral, Qwen2 or Qwen3 model with JAX: all of its weights, or a LoRA adapter."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from pipelines.data.corpus import Batch, Corpus
from pipelines.data.examples import Examples
from pipelines.data.pretrained import Pretrained
from pipelines.workloads.hf_architecture import stored_weights, transformer_config
from pipelines.workloads.hf_config import FineTuning
from pipelines.workloads.hf_export import HuggingFaceExport
from pipelines.workloads.jax_transformer import weighted_loss
from pipelines.workloads.tpu_flags import recipe_flags
from tpu_ray import Rows, load_weights

State = dict[str, Any]

_BLOCK = 512
_WARMUP_SHARE, _FINAL_RATE_SHARE = 0.05, 0.1


def learning_rate(settings: FineTuning, width: int, steps: int) -> optax.Schedule:
    """The rate of each update, counted from 0."""
    peak = settings.peak_rate(width)
    warmup = int(steps * _WARMUP_SHARE) if settings.warmup_steps is None else settings.warmup_steps
    decay = settings.decay_steps or max(1, steps - warmup)
    # From above zero, so that the first step already learns.
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, warmup + decay, peak * _FINAL_RATE_SHARE
    )


def _decayed(weights: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("scale", "bias"), weights)


def _block(seq_len: int) -> int:
    """It has to divide the row, and a very short one would be slower than none."""
    return next((block for block in range(_BLOCK, _BLOCK // 16, -1) if seq_len % block == 0), seq_len)


class Finetune:
    """The workload `finetune`. Its state has `params`, with LoRA also `lora`, and the optimizer's."""

    _compiler_flags = staticmethod(recipe_flags)

    def __init__(self, model: str, corpus: Corpus | Examples, steps: int, model_name: str, **settings: Any) -> None:
        """`model` is a folder that this host reads, and `model_name` what the user called it."""
        self._model, self._corpus = replace(Pretrained.find(model), name=model_name), corpus
        self._settings = own = FineTuning(**settings)
        self.config = config = replace(
            transformer_config(self._model),
            compute_dtype=own.compute_dtype or "float32",
            remat=own.remat_policy,
            attention_block=_block(corpus.seq_len),
            loss_block=_block(corpus.seq_len),
            lora_scale=own.alpha / (own.lora_rank or 1),
        )
        if config.vocab_size < corpus.vocab_size:
            raise ValueError(
                f"The tokenizer has {corpus.vocab_size} tokens, but the model has only {config.vocab_size}."
            )
        self._trained = "lora" if own.lora_rank else "params"
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(own.max_grad_norm),
            optax.adamw(learning_rate(own, config.width, steps), weight_decay=own.weight_decay, mask=_decayed),
        )

    def init(self, seed: int) -> State:
        """`warm_start` fills the weights. Those that are not trained need no more bits than they are computed with."""
        config, rank = self.config, self._settings.lora_rank
        dtype = config.compute_dtype if rank else jnp.float32
        state = {
            "params": unflatten_dict({path: jnp.zeros(shape, dtype) for path, shape in config.shapes.items()}, "/")
        }
        if rank:
            keys, layers = jax.random.split(jax.random.key(seed), len(config.projections)), config.num_layers
            adapters = {
                name: {
                    "a": jax.random.uniform(key, (layers, inputs, rank), minval=-1, maxval=1) * inputs**-0.5,
                    "b": jnp.zeros((layers, rank, outputs)),
                }
                for key, (name, (inputs, outputs)) in zip(keys, config.projections.items(), strict=True)
            }
            state["lora"] = {"layers": adapters}
        return {**state, "opt_state": self._optimizer.init(state[self._trained])}

    def partition_specs(self, state: State) -> Any:
        axes, shapes = jax.sharding.get_abstract_mesh().shape, self.config.shapes
        fsdp, tensor = axes.get("fsdp", 1), axes.get("tensor", 1)
        if tensor > 1:
            specs = {path: self.config.spec(path, fsdp, tensor) for path in shapes}
        else:
            # By outputs, which are the rows of a stored matrix, so that a host reads only its own part of the file.
            kernels = [path for path in shapes if path.endswith("/kernel") and fsdp > 1]
            specs = {path: (None, None, "fsdp") for path in kernels if shapes[path][-1] % fsdp == 0}
        return {"params": unflatten_dict(specs, "/")}

    def warm_start(self, state: State) -> State:
        like = jax.tree.map(
            lambda own: jax.ShapeDtypeStruct(own.shape, own.dtype, sharding=own.sharding), state["params"]
        )
        for zeros in jax.tree.leaves(state["params"]):
            zeros.delete()  # The devices may have no room for the weights twice.
        return {**state, "params": load_weights(stored_weights(self._model, self.config), like)}

    def batch(self, rows: Rows) -> Batch:
        return self._corpus.batch(rows)

    def step(self, state: State, batch: Any) -> tuple[State, dict[str, Any]]:
        trained = state[self._trained]
        gradient = jax.value_and_grad(lambda own, part: self._loss({**state, self._trained: own}, part))
        loss, grads = self._mean_over_microbatches(lambda part: gradient(trained, part), batch)
        updates, opt_state = self._optimizer.update(grads, state["opt_state"], trained)
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads), "tokens": batch["lengths"].sum()}
        is_token = jnp.arange(batch["positions"].shape[1]) < batch["lengths"][:, None]
        seen = (batch["positions"] + 1.0) * is_token
        metrics["model_flops"] = self.config.model_flops(seen, self._settings.lora_rank or 0)
        return {**state, self._trained: optax.apply_updates(trained, updates), "opt_state": opt_state}, metrics

    def evaluate(self, state: State, batch: Any) -> dict[str, Any]:
        return {"loss": self._mean_over_microbatches(lambda part: self._loss(state, part), batch)}

    def _sharded_export(self, state: State) -> HuggingFaceExport:
        weights, adapter = (flatten_dict(state.get(name, {}), sep="/") for name in ("params", "lora"))
        return HuggingFaceExport(self._model, self.config, self._settings, weights, adapter)

    def _loss(self, state: State, batch: Any) -> jax.Array:
        variables, tokens = {name: state[name] for name in {"params", self._trained}}, batch["tokens"]
        return weighted_loss(self.config, variables, tokens, batch["weights"] / len(tokens), batch["positions"])

    def _mean_over_microbatches(self, function: Any, batch: Any) -> Any:
        if (count := self._settings.microbatches or 1) == 1:
            return function(batch)
        # Every count-th row, so that each device keeps the rows that it has.
        parts = jax.tree.map(lambda own: own.reshape(-1, count, *own.shape[1:]).swapaxes(0, 1), batch)
        shapes = jax.eval_shape(function, jax.tree.map(lambda own: own[0], parts))

        def add(total: Any, part: Any) -> tuple[Any, None]:
            return jax.tree.map(lambda so_far, own: so_far + own / count, total, function(part)), None

        return jax.lax.scan(add, jax.tree.map(lambda own: jnp.zeros(own.shape, own.dtype), shapes), parts)[0]
