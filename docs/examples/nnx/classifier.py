import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import tpu_ray


class Mlp(nnx.Module):
    def __init__(self, width, rngs):
        self.up = nnx.Linear(32, width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(width, 4, rngs=rngs)

    def __call__(self, features):
        return self.down(self.dropout(nnx.gelu(self.up(features))))


def examples(count, seed):
    """Stands for your own source: anything with a length and an index."""
    features = np.random.default_rng(seed).normal(size=(count, 32)).astype(np.float32)
    return grain.MapDataset.source([{"features": row, "label": row[:4].argmax()} for row in features])


def score(model, batch):
    logits = model(batch["features"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}


class Classifier:
    def __init__(self, width, learning_rate, microbatches):
        self.width, self.microbatches = width, microbatches
        self.optimizer = optax.adamw(learning_rate)

    def init(self, seed):
        model = Mlp(self.width, nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, self.optimizer, wrt=nnx.Param)
        self.graph, state = nnx.split({"model": model, "optimizer": optimizer})
        return state

    def partition_specs(self, state):
        return tpu_ray.specs_by_path(
            {"up/kernel": jax.P("fsdp", "tensor"), "up/bias": jax.P("tensor"), "down/kernel": jax.P("tensor", "fsdp")}
        )

    def batch_iterator(self, rows):
        # Shuffled anew for each epoch. Hosts along the tensor axis have the same shard.
        shuffled = examples(512, seed=0).shuffle(seed=rows.seed).repeat()
        return shuffled[rows.shard_index :: rows.shard_count].to_iter_dataset().batch(len(rows))

    def step(self, state, batch):
        both = nnx.merge(self.graph, state)
        # Each microbatch takes some rows of every device, so no row has to move.
        parts = jax.tree.map(lambda rows: rows.reshape(-1, self.microbatches, *rows.shape[1:]).swapaxes(0, 1), batch)
        total = jax.tree.map(jnp.zeros_like, nnx.state(both["model"], nnx.Param))

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
        def accumulate(carry, part):
            model, total = carry
            (loss, scores), grads = nnx.value_and_grad(score, has_aux=True)(model, part)
            return (model, jax.tree.map(jnp.add, total, grads)), {"loss": loss, "scores": scores}

        (_, total), metrics = accumulate((both["model"], total), parts)
        both["optimizer"].update(both["model"], jax.tree.map(lambda grad: grad / self.microbatches, total))
        return nnx.state(both), jax.tree.map(jnp.mean, metrics)

    def batch(self, rows):
        """Training has its iterator, so this gives only held-out rows."""
        held_out, first = examples(256, seed=1).repeat(), (rows.step - 1) * rows.batch_size
        return jax.tree.map(lambda *items: np.stack(items), *(held_out[first + row] for row in rows.indices))

    def evaluate(self, state, batch):
        model = nnx.merge(self.graph, state)["model"]
        model.eval()
        loss, scores = score(model, batch)
        return {"loss": loss, "scores": scores}
