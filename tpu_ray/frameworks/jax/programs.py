"""A workload as sharded programs, lowered from shapes alone: nothing is allocated, and no device is needed."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_ray.frameworks.jax.mesh import DATA_AXIS, split_largest_axis
from tpu_ray.workload import Workload


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _described(tree: Any) -> dict[str, str]:
    leaves = (
        (path, leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)
    )
    return {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


class Programs:
    """Lowers a workload's `init`, `step` and `evaluate` for a mesh."""

    def __init__(self, workload: Workload, mesh: Mesh, *, seed: int, batch_size: int, sharded: bool) -> None:
        self.mesh = mesh
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.by_row = NamedSharding(mesh, PartitionSpec(DATA_AXIS))
        self._workload = workload
        # Jitted, so that one trace serves for the shapes and for the program.
        self._init = jax.jit(lambda: workload.init(seed), inline=True)
        self._batch_size = batch_size
        self._sharded = sharded

    @cached_property
    def state(self) -> Any:
        """The state's shapes, dtypes and shardings."""

        def place(leaf: Any) -> jax.ShapeDtypeStruct:
            spec = split_largest_axis(leaf.shape, self.mesh.size) if self._sharded else PartitionSpec()
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(place, self.trace_init())

    def global_batch(self, rows: Any) -> Any:
        """The global batch's shapes, from any number of its rows."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(
                (self._batch_size, *leaf.shape[1:]),
                jax.dtypes.canonicalize_dtype(leaf.dtype),
                sharding=self.by_row,
            ),
            rows,
        )

    def lower_init(self) -> jax.stages.Lowered:
        # Each trace may build its own optimizer or graph, and those would not compare equal.
        structure = jax.tree.structure(self.state)
        return self.lower(
            lambda: jax.tree.unflatten(structure, jax.tree.leaves(self._init())), out_shardings=_shardings(self.state)
        )

    def initial_values(self, positions: list[int]) -> list[jax.Array]:
        """Some small arrays of the initial state, by their place among its leaves. The rest is never allocated."""

        def select() -> list[jax.Array]:
            leaves = jax.tree.leaves(self._init())
            return [leaves[position] for position in positions]

        return list(self.lower(select, out_shardings=self.replicated).compile()())

    def trace_init(self) -> Any:
        """Due even where the state is loaded: `init` may set attributes that the workload's other methods need."""
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.eval_shape(self._init)

    def lower_step(self, rows: Any) -> jax.stages.Lowered:
        return self.lower(
            self._step,
            self.state,
            self.global_batch(rows),
            out_shardings=(_shardings(self.state), self.replicated),
            donate_argnums=0,
        )

    def lower_evaluate(self, rows: Any) -> jax.stages.Lowered:
        evaluate = self._workload.evaluate  # type: ignore[attr-defined]
        return self.lower(evaluate, self.state, self.global_batch(rows), out_shardings=self.replicated)

    def lower(self, function: Callable[..., Any], *shapes: Any, **options: Any) -> jax.stages.Lowered:
        # With the mesh in scope, a workload can constrain its activations with a bare PartitionSpec("data").
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(function, keep_unused=True, **options).lower(*shapes)

    def _step(self, state: Any, batch: Any) -> tuple[Any, Any]:
        result = self._workload.step(state, batch)
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping) and "loss" in result[1]
        ):
            raise TypeError("A workload's step must return (state, metrics), with 'loss' among the metrics.")
        before, after = (_described(tree) for tree in (self.state, result[0]))
        if changed := [name for name in {**before, **after} if before.get(name) != after.get(name)]:
            was, now = (side.get(changed[0], "absent") for side in (before, after))
            raise TypeError(
                f"A step must keep the state's shapes and dtypes: state{changed[0]} was {was}, and is {now}."
            )
        return jax.tree.unflatten(jax.tree.structure(self.state), jax.tree.leaves(result[0])), result[1]
