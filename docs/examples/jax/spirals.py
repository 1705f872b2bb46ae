import jax
import jax.numpy as jnp
import numpy as np
import optax


class Spirals:
    """Tells three spiral arms apart."""

    def __init__(self, width, learning_rate):
        self.width = width
        self.optimizer = optax.adam(learning_rate)

    def init(self, seed):
        first, second = jax.random.split(jax.random.key(seed))
        params = {
            "in": jax.random.normal(first, (3, self.width)),
            "out": jax.random.normal(second, (self.width, 3)) / 9,
        }
        return {"params": params, "opt_state": self.optimizer.init(params)}

    def batch(self, rows):
        # Your own loader goes here. It reads only this host's rows, and the same ones whatever the slice.
        arm, radius = np.array([(rng.integers(3), rng.random()) for rng in rows.rngs()]).T
        angle = 2 * np.pi * arm / 3 + 2 * radius
        points = np.stack([radius * np.cos(angle), radius * np.sin(angle), np.ones(len(rows))], axis=1)
        return {"points": points.astype(np.float32), "arm": arm.astype(np.int32)}

    def loss(self, params, batch):
        logits = jnp.tanh(batch["points"] @ params["in"]) @ params["out"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["arm"]).mean()

    def step(self, state, batch):
        loss, grads = jax.value_and_grad(self.loss)(state["params"], batch)
        updates, opt_state = self.optimizer.update(grads, state["opt_state"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, {"loss": loss}

    def evaluate(self, state, batch):
        return {"loss": self.loss(state["params"], batch)}
