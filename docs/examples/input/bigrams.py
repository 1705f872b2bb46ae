import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow.parquet


class Bigrams:
    """Predicts each byte from the one before it."""

    def __init__(self, prepared):
        self.tokens = np.stack(pyarrow.parquet.read_table(prepared)["tokens"].to_numpy()).astype(np.int32)

    def init(self, seed):
        return {"params": jnp.zeros((256, 256))}

    def batch(self, rows):
        # Each epoch has every example once, in an order of its own. A position says all, so there is no state.
        shuffled = grain.MapDataset.source(self.tokens).shuffle(seed=rows.seed).repeat()
        return np.stack([shuffled[(rows.step - 1) * rows.batch_size + row] for row in rows.indices])

    def step(self, state, batch):
        def loss_of(table):
            return optax.softmax_cross_entropy_with_integer_labels(table[batch[:, :-1]], batch[:, 1:]).mean()

        loss, grad = jax.value_and_grad(loss_of)(state["params"])
        return {"params": state["params"] - 100 * grad}, {"loss": loss}
