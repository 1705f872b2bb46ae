"""Sorts a JAX workload's state into parameters, optimizer state and the rest, by its names and types."""

from collections.abc import Iterator
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

_PARAMETER_NAMES = {"params", "parameters", "weights", "model"}
_OPTIMIZER_NAMES = {"opt", "optim", "optimizer", "optimiser", "momentum", "velocity", "mu", "nu"}


def bytes_per_device(tree: Any) -> int:
    """Of shapes with shardings."""
    return sum(prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def state_bytes_by_role(state: Any) -> dict[str, int]:
    parts: dict[str, list[Any]] = {"parameter": [], "optimizer": [], "other_state": []}
    for role, part in _roles(state):
        parts[role].append(part)
    if not parts["parameter"]:
        # As in `(params, opt_state)`, or a state that is nothing but its weights.
        rest, parts["other_state"] = parts["other_state"], []
        for leaf in jax.tree.leaves(rest):
            is_weight = leaf.ndim > 0 and jnp.issubdtype(leaf.dtype, jnp.inexact)
            parts["parameter" if is_weight else "other_state"].append(leaf)
    return {f"{role}_bytes": bytes_per_device(part) for role, part in parts.items()}


def _roles(state: Any) -> Iterator[tuple[str, Any]]:
    for path, part in jax.tree.leaves_with_path(state, is_leaf=_is_optax_state):
        # The outermost name decides: an optimizer's state mirrors the parameters, and a layer may be called anything.
        named = next(filter(None, map(_role_named_by, path)), "other_state")
        yield "optimizer" if _is_optax_state(part) else named, part


def _role_named_by(key: Any) -> str | None:
    name = jax.tree_util.keystr((key,), simple=True).lower().removesuffix("state").removesuffix("_")
    return "optimizer" if name in _OPTIMIZER_NAMES else "parameter" if name in _PARAMETER_NAMES else None


def _is_optax_state(node: Any) -> bool:
    return type(node).__module__.partition(".")[0] == "optax"
