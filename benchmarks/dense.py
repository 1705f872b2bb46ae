"""A workload whose step is as short as one likes. gloo takes half a second over a transformer's collectives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_ray import Rows


class Dense:
    def __init__(self, width: int, repeats: int, linked: bool, corpus: object = None) -> None:
        """A `linked` step sums its gradient over all devices. A corpus is only there to be prepared and shipped."""
        self._width, self._repeats, self._linked = width, repeats, linked

    def init(self, seed: int) -> Any:
        return jax.random.normal(jax.random.key(seed), (self._width, self._width)) / self._width**0.5

    def batch(self, rows: Rows) -> np.ndarray:
        return np.random.default_rng(rows.step).random((rows.batch_size, self._width), np.float32)[list(rows.indices)]

    def step(self, weights: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        mixed = jax.lax.fori_loop(0, self._repeats, lambda _, carried: jnp.tanh(carried @ weights), weights)
        if self._linked:
            mixed += jax.grad(lambda own: jnp.mean((batch @ own - batch) ** 2))(weights)
        return weights - 1e-4 * mixed, {"loss": jnp.mean(mixed**2)}
