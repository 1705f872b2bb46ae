"""Meshes and specs with JAX, on 16 devices in one process. pod/test_meshes.py has them on four hosts."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import tpu_ray
from tests.unit.jax_hosts import TWO_AXES, Annotated, engine_for, sixteen_devices, started
from tests.unit.test_jax_lm import workload
from tpu_ray.core.errors import InputError
from tpu_ray.slices.layout import plain_spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run():
    with sixteen_devices() as run:
        yield run


def _specs(workload, mesh=TWO_AXES):
    return {own.name: plain_spec(own.spec) for own in engine_for(workload, mesh).placed_arrays() if any(own.spec)}


def _shard_shapes_after_a_step(workload):
    engine, batch = started(workload)
    metrics = engine.dispatch("step", batch)()
    return metrics, {name: engine.pieces(name).parts[0][1].shape for name in engine.checksums()}


def test_nnx_metadata_is_the_default_and_the_optimizer_follows(run):
    metrics, shapes = run(_shard_shapes_after_a_step, Annotated())
    assert metrics == {"loss": metrics["loss"], "nested/twice": 2 * metrics["loss"]}
    for prefix in ("0", "1/opt_state/0/mu", "1/opt_state/0/nu"):
        assert (shapes[f"{prefix}/first/kernel/value"], shapes[f"{prefix}/mu/kernel/value"]) == ((4, 32), (8, 32))


@pytest.mark.parametrize(
    ("workload", "mesh", "message"),
    [
        (Annotated(), {"fsdp": -1}, "0/first/kernel.*has no axis tensor"),
        (Annotated(), None, "0/first/kernel.*has no axis fsdp"),
        (Annotated(width=63), TWO_AXES, "0/first/kernel.*length 63, which tensor=2 does not divide"),
    ],
)
def test_metadata_that_cannot_work_is_refused_with_its_array_and_axis(run, workload, mesh, message):
    with pytest.raises(InputError, match=message):
        run(_specs, workload, mesh)


class WithSpecs:
    mesh = warm_start = batch_iterator = "Plain attributes are no hooks."

    def __init__(self, form):
        self.form = form

    def init(self, seed):
        import jax.numpy as jnp
        import optax

        params = {"dense": {"kernel": jnp.zeros((128, 256))}, "value": {"kernel": jnp.zeros((128, 256))}}
        return {"params": params, "opt_state": (optax.adam(0.1).init(params), optax.adafactor(0.1).init(params))}

    def partition_specs(self, state):
        import jax

        spec = jax.P("tensor", "fsdp")
        return {
            "patterns": lambda: tpu_ray.specs_by_path({"^params/dense/": spec}),
            "subtree": lambda: {"params": {"dense": spec}, "opt_state": None},
            "every leaf": lambda: jax.tree.map_with_path(
                lambda path, leaf: spec if "dense" in str(path) and leaf.ndim == 2 else None, state
            ),
        }[self.form]()


@pytest.mark.parametrize("form", ["patterns", "subtree", "every leaf"])
def test_partition_specs_may_be_patterns_a_prefix_or_a_whole_tree(run, form):
    expected = {"dense": ("tensor", "fsdp"), "value": (None, "fsdp")}
    assert run(_specs, WithSpecs(form)) == {
        f"{prefix}/{layer}/kernel": spec
        for prefix in ("params", "opt_state/0/0/mu", "opt_state/0/0/nu")
        for layer, spec in expected.items()
    }


def _collectives(workload, mesh, num_slices):
    """Each with the groups of devices that take part."""
    engine, _ = started(workload, mesh, num_slices=num_slices)
    [step] = [program for key, program in engine._executables.ready.items() if key[0] == "step"]
    found = []
    for line in step.as_text().splitlines():
        if kind := re.search(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\(", line):
            found.append((kind[1], line.split(" = ")[1].split(kind[0])[0], _groups(line)))
    return found


def _groups(line):
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        return [list(map(int, group.split(","))) for group in re.findall(r"\{(.*?)\}", listed[1])]
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        ids = _iota(named[2] or "[16]").reshape(list(map(int, sizes.values())))
        within = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", named[3])]
        ids = np.moveaxis(ids, within, range(-len(within), 0))
        return ids.reshape(-1, np.prod(ids.shape[-len(within) :])).tolist()
    shape, iota = re.search(r"replica_groups=\[([\d,]+)\]<=(\S+)", line).groups()
    return _iota(iota).reshape(list(map(int, shape.split(",")))).tolist()


def _iota(text):
    shape, order = re.match(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text).groups()
    ids = np.arange(16).reshape(list(map(int, shape.split(","))))
    return (ids.transpose(list(map(int, order.split(",")))) if order else ids).ravel()


def _of_jax_lm(mesh, num_slices):
    return _collectives(workload(num_layers=1), mesh, num_slices)


def test_with_two_slices_weights_are_gathered_within_each_and_only_sums_cross(run):
    found = run(_of_jax_lm, {"fsdp": -1}, 2)
    crosses = [any(min(group) < 8 <= max(group) for group in groups) for _, _, groups in found]
    assert {kind for (kind, _, _), crossing in zip(found, crosses, strict=True) if crossing} == {"all-reduce"}
    assert "all-gather" in {kind for kind, _, _ in found}


def test_the_transformers_tensor_axis_splits_heads_and_gathers_no_activation(run):
    found = run(_of_jax_lm, TWO_AXES, 1)
    # Activations are [2 rows, 64 positions, ...] on each device.
    moved = {kind for kind, result, _ in found if re.search(r"f32\[(2|16),64,\d+[,\d]*\]", result)}
    assert moved == {"all-reduce"}


def _specs_of_jax_lm(mesh, changes):
    return _specs(workload(**changes), mesh)


def test_the_transformer_takes_any_mesh(run):
    unrolled = run(_specs_of_jax_lm, {"data": -1, "tensor": 4}, {"scan_layers": False, "vocab_size": 259})
    assert unrolled["params/layer_1/qkv/kernel"] == unrolled["params/output"] == (None, "tensor")
    assert run(_specs_of_jax_lm, {"fsdp": -1}, {})["params/embedding"] == ("fsdp", None)
    assert run(_specs_of_jax_lm, TWO_AXES, {})["opt_state/1/0/nu/layers/mlp_out/kernel"] == (None, "tensor", "fsdp")


def _checksums_through_a_snapshot(mesh):
    from tpu_ray.checkpoint.snapshot_writer import SnapshotRequest, SnapshotWriter
    from tpu_ray.runtime.snapshot_file import SnapshotFiles

    files, phases = SnapshotFiles(), SimpleNamespace(phase=lambda _: nullcontext())
    (first, batch), (second, _) = started(Annotated()), started(Annotated(), mesh)
    first.dispatch("step", batch)()
    taken = SnapshotWriter(first, files, phases, 0).take(SnapshotRequest(7, 0, frozenset()))
    assert (taken.problem, first.checksums() == second.checksums()) == (None, False)
    saved, loss = first.checksums(), first.dispatch("step", batch)()["loss"]
    SnapshotWriter(second, files, phases, 0).load(7)
    return (saved, loss), (second.checksums(), second.dispatch("step", batch)()["loss"])


@pytest.mark.parametrize("mesh", [TWO_AXES, {"data": 2, "fsdp": 2, "tensor": 4}])
def test_a_snapshot_with_random_keys_loads_into_any_layout(run, mesh):
    (saved, loss), (loaded, again) = run(_checksums_through_a_snapshot, mesh)
    assert (loaded, again) == (saved, pytest.approx(loss, abs=0 if mesh == TWO_AXES else 1e-5))
