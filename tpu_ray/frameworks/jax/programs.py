"""A workload as sharded programs, lowered from shapes alone: nothing is allocated, and no device is needed."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import NamedSharding, PartitionSpec

from tpu_ray.frameworks.batches import flat_metrics
from tpu_ray.frameworks.jax.flags import flags_of
from tpu_ray.frameworks.jax.mesh import abstract_mesh, make_mesh, partition_spec
from tpu_ray.frameworks.jax.state import place_state, state_arrays
from tpu_ray.frameworks.partitioning import checked_spec
from tpu_ray.slices.layout import Layout, PlacedArray
from tpu_ray.workload import Workload


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _described(tree: Any) -> dict[str, str]:
    leaves = (
        (path, leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)
    )
    return {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


def _constants(traced: Any) -> Iterator[Any]:
    if isinstance(traced, ClosedJaxpr):
        yield from traced.consts
        yield from _constants(traced.jaxpr)
    elif isinstance(traced, Jaxpr):
        for equation in traced.eqns:
            yield from _constants((*equation.invars, *equation.params.values()))
        yield from _constants(tuple(traced.outvars))
    elif isinstance(traced, Literal):
        yield traced.val
    elif isinstance(traced, tuple):
        for part in traced:
            yield from _constants(part)


def trace_state(init: Callable[[], Any], layout: Layout) -> Any:
    """The state's shapes, where there are no devices."""
    with jax.sharding.use_abstract_mesh(abstract_mesh(layout)):
        return _traced(init, layout)


def _traced(init: Callable[[], Any], layout: Layout) -> Any:
    try:
        return jax.eval_shape(init)
    except ValueError:
        # NNX applies an annotation as it makes the variable, and its error does not say which variable that is.
        if nnx := sys.modules.get("flax.nnx"):
            with nnx.use_eager_sharding(False):
                for array in state_arrays(jax.eval_shape(lambda: getattr(init, "__wrapped__", init)())):
                    checked_spec(array, array.declared or (), layout)
        raise


class Programs:
    """Lowers a workload's `init`, `step` and `evaluate` for a mesh."""

    def __init__(
        self, workload: Workload, layout: Layout, devices: Sequence[Any], *, seed: int, batch_size: int
    ) -> None:
        self.mesh = mesh = make_mesh(layout, devices)
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.by_row = NamedSharding(mesh, partition_spec((layout.row_axes,)))
        self.flags = flags_of(workload, devices[0].device_kind)
        self._workload, self._layout, self._batch_size = workload, layout, batch_size
        # Jitted, so that one trace serves for the shapes and for the program.
        self._init = jax.jit(lambda: workload.init(seed), inline=True)

    @cached_property
    def placed(self) -> list[PlacedArray]:
        return place_state(self._workload, self.trace_init(), self._layout)

    @cached_property
    def state(self) -> Any:
        """The state's shapes, dtypes and shardings."""
        leaves, structure = jax.tree.flatten(self.trace_init())
        shardings = [NamedSharding(self.mesh, partition_spec(array.spec)) for array in self.placed]
        pairs = zip(leaves, shardings, strict=True)
        return jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=own) for a, own in pairs])

    def constant_bytes(self) -> int:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            constants = {id(value): value for value in _constants(self._init.trace().jaxpr)}
        return sum(value.size * value.dtype.itemsize for value in constants.values() if hasattr(value, "size"))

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
            return _traced(self._init, self._layout)

    def lower_step(self, rows: Any) -> jax.stages.Lowered:
        return self.lower(
            self._step,
            self.state,
            self.global_batch(rows),
            out_shardings=(_shardings(self.state), self.replicated),
            donate_argnums=0,
        )

    def lower_evaluate(self, rows: Any) -> jax.stages.Lowered:
        def evaluate(state: Any, batch: Any) -> dict[str, Any]:
            return flat_metrics(self._workload.evaluate(state, batch))  # type: ignore[attr-defined]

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
        return jax.tree.unflatten(jax.tree.structure(self.state), jax.tree.leaves(result[0])), flat_metrics(result[1])
