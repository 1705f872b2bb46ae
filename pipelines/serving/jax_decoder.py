"""The training transformer with a cache of keys and values, on one device or sharded over a slice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import AxisType, NamedSharding

from pipelines.serving.batching import PROMPT_BLOCK, Feed, Step
from pipelines.workloads.jax_transformer import Cache, Transformer, logits
from pipelines.workloads.transformer_config import TransformerConfig
from tpu_ray import load_weights
from tpu_ray.frameworks.stored import StoredArrays

KeysAndValues = tuple[jax.Array, jax.Array]


class JaxDecoder:
    """All devices form one tensor axis. Only activations travel between them, and the weights never do."""

    def __init__(self, config: TransformerConfig, stored: StoredArrays, devices: Sequence[Any]) -> None:
        config, parts = replace(config, attention_block=PROMPT_BLOCK), len(devices)
        self._mesh = jax.make_mesh((1, parts), ("data", "tensor"), (AxisType.Auto,) * 2, devices=devices)
        self._whole = self._sharding()
        self.weights: dict[str, jax.Array] = {}
        for path, shape in config.shapes.items():
            dtype = "float32" if path.endswith("/scale") else config.compute_dtype
            like = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=self._sharding(*config.spec(path, 1, parts)))
            self.weights |= load_weights(stored, {path: like})
        by_head = (self._sharding(None, None, None, "tensor" if config.is_split("q_proj", parts) else None),) * 2
        self._read = jax.jit(partial(_read, config), donate_argnums=1, out_shardings=(self._whole, by_head))
        self._resize = jax.jit(_resize, static_argnums=(1, 2), out_shardings=by_head)
        shape = (config.num_layers, 1, 1, config.kv_heads_over(parts), config.head_width)
        self._empty = jax.jit(lambda: (jnp.zeros(shape, config.compute_dtype),) * 2, out_shardings=by_head)
        self._cache = self._empty()

    def advance(self, step: Step) -> list[int]:
        try:
            return [feed.choose(scores) for feed, scores in zip(step.feeds, self.logits(step), strict=True)]
        except Exception:
            self._cache = self._empty()  # It was given to the pass that failed, and the requests in it have failed too.
            raise

    def logits(self, step: Step) -> list[np.ndarray]:
        """After each feed's last token. Feeds of one token share a forward pass."""
        if self._cache[0].shape[1:3] != (step.slots, step.length):
            self._cache = self._resize(self._cache, step.slots, step.length)
        singles = [feed for feed in step.feeds if len(feed.tokens) == 1]
        passes = [([feed], (1, PROMPT_BLOCK)) for feed in step.feeds if len(feed.tokens) > 1]
        by_slot: dict[int, np.ndarray] = {}
        for feeds, shape in passes + [(singles, (step.slots, 1))] * bool(singles):
            by_slot |= dict(zip([feed.slot for feed in feeds], self._forward(feeds, shape, step.slots), strict=False))
        return [by_slot[feed.slot] for feed in step.feeds]

    def _forward(self, feeds: list[Feed], shape: tuple[int, int], slots: int) -> np.ndarray:
        """What padding leaves in the cache is overwritten before it is visible."""
        inputs = np.zeros((shape[0], 3 + shape[1]), np.int32)
        inputs[:, 0] = slots
        for row, feed in enumerate(feeds):
            inputs[row, : 3 + len(feed.tokens)] = [feed.slot, feed.start, len(feed.tokens) - 1, *feed.tokens]
        # Each host fills its own devices, with no collective.
        placed = jax.make_array_from_callback(inputs.shape, self._whole, inputs.__getitem__)
        with jax.set_mesh(self._mesh):
            scores, self._cache = self._read(self.weights, self._cache, placed)
        return np.asarray(scores.addressable_data(0))

    def _sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self._mesh, jax.P(*axes))


def _read(
    config: TransformerConfig, weights: dict[str, jax.Array], cache: KeysAndValues, inputs: jax.Array
) -> tuple[jax.Array, KeysAndValues]:
    """A row of `inputs` is a slot, the position of its first token, the index of its last, and the tokens."""
    (slots, starts, lasts), tokens, params = inputs[:, :3].T, inputs[:, 3:], unflatten_dict(weights, "/")
    positions = starts[:, None] + jnp.arange(tokens.shape[1])
    outputs: Any = Transformer(config).apply({"params": params}, tokens, positions, Cache(*cache, slots))
    features = jnp.take_along_axis(outputs[0], lasts[:, None, None], axis=1)
    return logits(config, params, features)[:, 0], (outputs[1].keys, outputs[1].values)


def _resize(cache: KeysAndValues, slots: int, length: int) -> Any:
    def resized(array: jax.Array) -> jax.Array:
        kept = array[:, :slots, :length]
        return jnp.pad(kept, [(0, 0), (0, slots - kept.shape[1]), (0, length - kept.shape[2]), (0, 0), (0, 0)])

    return tuple(map(resized, cache))
