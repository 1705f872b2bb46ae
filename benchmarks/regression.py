"""A workload with a quick step and a state of several blocks on each host. Rounding errors die out in it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_ray import Rows

_WIDTH = 64


class Regression:
    def __init__(self, state_mib: int) -> None:
        self._length = state_mib * 2**18

    def init(self, seed: int) -> Any:
        key = jax.random.key(seed)
        return {"weights": jnp.zeros(_WIDTH), "means": jax.random.uniform(key, [self._length]), "key": key}

    def batch(self, rows: Rows) -> np.ndarray:
        return np.stack([rng.normal(size=_WIDTH) for rng in rows.rngs()]).astype(np.float32)

    def step(self, state: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        key, noise = jax.random.split(state["key"])
        targets = batch.mean(1) + jax.random.normal(noise, batch.shape[:1])
        loss, grads = jax.value_and_grad(lambda own: jnp.mean((batch @ own - targets) ** 2))(state["weights"])
        # Every byte changes at every step, and remembers the steps before.
        means = 0.999 * state["means"] + 0.001 * loss
        return {"weights": state["weights"] - 0.01 * grads, "means": means, "key": key}, {"loss": loss}
