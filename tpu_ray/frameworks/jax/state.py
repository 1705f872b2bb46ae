"""A JAX workload's state as named arrays: which are weights, which the optimizer's, and how each is to be split."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from tpu_ray.frameworks.jax.mesh import abstract_mesh
from tpu_ray.frameworks.partitioning import Role, StateArray, is_spec, place_arrays
from tpu_ray.slices.layout import Layout, PlacedArray
from tpu_ray.workload import Workload, optional_method

_PARAMETER_NAMES = {"params", "parameters", "weights", "model"}
_OPTIMIZER_NAMES = {"opt", "optim", "optimizer", "optimiser"}
# A layer may be called so too, so these count only at the top, and beside parameters that are named as such.
_MOMENT_NAMES = {"momentum", "velocity", "moments", "adam", "mu", "nu", "m", "v"}


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def key_data(leaf: Any) -> Any:
    """A random key as plain numbers, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def key_data_shape(leaf: Any) -> Any:
    """The same for a leaf's shape and sharding."""
    if not is_key(leaf):
        return leaf
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    spec = PartitionSpec(*leaf.sharding.spec, *[None] * (data.ndim - len(leaf.sharding.spec)))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=NamedSharding(leaf.sharding.mesh, spec))


def named_leaves(tree: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf with its name, and the NNX variable that holds it, if one does. That adds nothing to the name."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        if _is_variable(node):
            yield from ((path_name(path + inner[1:]), leaf, node) for inner, leaf in jax.tree.leaves_with_path(node))
        else:
            yield path_name(path) or "state", node, None


def state_arrays(state: Any) -> list[StateArray]:
    """In the order of its leaves."""
    leaves, roles = list(named_leaves(state)), _roles(state)
    weights: dict[tuple[Any, ...], str] = {}
    for wanted in ("parameter", "other_state"):
        for (name, leaf, _), role in zip(leaves, roles, strict=True):
            for ending in _endings(name) if role == wanted else ():
                weights.setdefault((leaf.shape, ending), name)
    arrays = []
    for (name, leaf, variable), role in zip(leaves, roles, strict=True):
        follows = declared = None
        if role == "optimizer":
            # Its path ends as its parameter's does.
            follows = next(filter(None, (weights.get((leaf.shape, ending)) for ending in _endings(name))), None)
        elif variable is not None and variable.get_metadata().get("out_sharding"):
            declared = sys.modules["flax.core.spmd"].get_pspec(*_annotation(variable))
        arrays.append(StateArray(name, leaf.shape, leaf.dtype.itemsize, role, follows, _plain(declared)))
    return arrays


def place_state(workload: Workload, state: Any, layout: Layout) -> list[PlacedArray]:
    """From the state's shapes, in the order of its leaves."""
    asked = {}
    if partition_specs := optional_method(workload, "partition_specs"):
        with jax.sharding.use_abstract_mesh(abstract_mesh(layout)):
            specs = partition_specs(state)
        for path, node in jax.tree.leaves_with_path(specs, is_leaf=lambda node: is_spec(node) or _is_variable(node)):
            asked[path_name(path)] = _plain(node.get_raw_value() if _is_variable(node) else node)
    return place_arrays(state_arrays(state), asked, layout)


def is_weight(array: StateArray, leaf: Any) -> bool:
    """What a model needs to predict: not the optimizer's state, nor a counter or a random key."""
    if array.role == "other_state":
        return bool(array.shape and jnp.issubdtype(leaf.dtype, jnp.inexact))
    return array.role == "parameter" and not is_key(leaf)


def _annotation(variable: Any) -> tuple[Any, Any]:
    metadata = variable.get_metadata()
    sharding = metadata["out_sharding"]
    return tuple(sharding) if isinstance(sharding, list) else sharding, metadata.get("sharding_rules")


def _plain(spec: Any) -> Any:
    return spec.spec if isinstance(spec, NamedSharding) else spec


def _endings(name: str) -> list[tuple[str, ...]]:
    """The longest first. The last is empty, for a parameter that is the whole tree."""
    parts = tuple(name.split("/"))
    return [parts[start:] for start in range(len(parts) + (len(parts) == 1 or parts[-1] in _MOMENT_NAMES))]


def _roles(state: Any) -> list[Role]:
    """Of each leaf, by its type or else by its names."""
    leaves, roles, tops = jax.tree.leaves(state), [], []
    for path, part in jax.tree.leaves_with_path(state, is_leaf=lambda node: _is_optax(node) or _is_variable(node)):
        names = [path_name([key]).lower().removesuffix("state").removesuffix("_") for key in path]
        # The outermost name decides: an optimizer's state mirrors the parameters, and a layer may be called anything.
        role = _role_by_type(part) or next(filter(None, map(_role_by_name, names)), None)
        count = len(jax.tree.leaves(part))
        roles += [role] * count
        tops += [names[0] if names else ""] * count

    def guess(leaf: Any, top: str) -> Role:
        if "parameter" in roles:
            return "optimizer" if top in _MOMENT_NAMES else "other_state"
        # As in `(params, opt_state)`, or a state that is nothing but its weights.
        return "parameter" if leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.inexact) else "other_state"

    return [role or guess(leaf, top) for role, leaf, top in zip(roles, leaves, tops, strict=True)]


def _role_by_type(node: Any) -> Role | None:
    if not _is_variable(node):
        return "optimizer" if _is_optax(node) else None
    nnx = sys.modules["flax.nnx"]
    if isinstance(node, nnx.OptState):
        return "optimizer"
    return "parameter" if isinstance(node, nnx.Param) else "other_state"


def _role_by_name(name: str) -> Role | None:
    return "optimizer" if name in _OPTIMIZER_NAMES else "parameter" if name in _PARAMETER_NAMES else None


def _is_optax(node: Any) -> bool:
    return type(node).__module__.partition(".")[0] == "optax"


def _is_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))
