"""Predictions and searches, with the real TPU compiler and with a stand-in for it."""

import json
from functools import partial
from importlib import import_module

import numpy as np
import pytest

from tests.standins.workers import forked_workers
from tests.unit.test_jax_lm import workload
from tpu_ray.core.errors import Cause, GangError, InputError
from tpu_ray.fit.predict import predict, state_bytes
from tpu_ray.fit.process import child_environment
from tpu_ray.fit.search import largest_batch, smallest_slices
from tpu_ray.fit.spec import FitSpec
from tpu_ray.slices.generations import GENERATIONS, GIB
from tpu_ray.slices.shape import resolve_slice, shapes_of

pytestmark = pytest.mark.slow

V4_8 = resolve_slice("v4-8")


class Ballast:
    """A user's workload that compiles at once, and whose state and rows take a known number of GiB."""

    def __init__(self, state_gib, row_gib):
        self.state_gib, self.row_gib = state_gib, row_gib

    def init(self, seed):
        import jax.numpy as jnp

        return {"weights": jnp.zeros((self.state_gib, 2**14, 2**14))}

    def batch(self, rows):
        return {"image": np.broadcast_to(np.float32(0), (len(rows), self.row_gib, 2**14, 2**14))}

    def step(self, state, batch):
        return {"weights": state["weights"] + 1}, {"loss": batch["image"][:, 0, 0, 0].sum()}


class Regression:
    def init(self, seed):
        import jax.numpy as jnp

        weights = jnp.zeros((512, 256))
        return {"params": weights, "momentum": weights, "count": jnp.int32(0)}

    def batch(self, rows):
        return np.zeros((len(rows), 512)), np.zeros((len(rows), 256))

    def step(self, state, batch):
        import jax

        inputs, targets = batch
        loss, gradient = jax.value_and_grad(lambda weights: ((inputs @ weights - targets) ** 2).mean())(state["params"])
        momentum = 0.9 * state["momentum"] + gradient
        return {"params": state["params"] - momentum, "momentum": momentum, "count": state["count"] + 1}, {"loss": loss}


def _call(module, function, *arguments):
    return json.loads(json.dumps(getattr(import_module(module), function)(*arguments)))


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    with forked_workers(1, [], child_environment({}, tmp_path_factory.mktemp("libtpu"))) as worker:
        yield worker


@pytest.fixture
def either_compiler(compiler_env, monkeypatch):
    for name, value in compiler_env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def one_process(compiler_env, either_compiler, request, monkeypatch):
    """Loading libtpu takes most of a small prediction's time. The stand-in can describe only one slice a process."""
    if not compiler_env:
        compiler = request.getfixturevalue("compiler")
        monkeypatch.setattr("tpu_ray.fit.predict.call_in_child", lambda *call, **_: compiler(_call, *call)[0])


@pytest.mark.parametrize(
    ("compiler_env", "name"),
    [
        ("stand-in", "v4-32"),
        *(
            pytest.param("libtpu", name, marks=pytest.mark.compiler)
            for name in ("v4-32", "v5e-16", "v5p-8", "v6e-8", "tpu7x-16")
        ),
    ],
    indirect=["compiler_env"],
)
def test_tiny_compiles_for_every_current_generation(one_process, name):
    fit = predict(FitSpec(workload, sharded=True), resolve_slice(name), 32)
    assert fit.fits
    assert fit.diagnosis() is None
    assert fit.optimizer_bytes == pytest.approx(2 * fit.parameter_bytes, abs=16)
    assert fit.batch_bytes == 32 * 65 * 4 // fit.devices
    assert fit.temporary_bytes > 0


def test_a_users_workload_is_split_over_two_slices(either_compiler):
    fit = predict(FitSpec(Regression, sharded=True, num_slices=2), V4_8, 64)
    assert fit.fits
    assert (fit.parameter_bytes, fit.optimizer_bytes, fit.other_state_bytes) == (512 * 256 * 4 // 8,) * 2 + (4,)
    assert fit.batch_bytes == 8 * (512 + 256) * 4
    assert fit.flops_per_step == 2 * (2 * 64 * 512 * 256)
    assert fit.bytes_needed >= fit.state_bytes + fit.batch_bytes
    assert json.loads(json.dumps(fit.to_json()))["lower_bound"] is False


class SplitRegression(Regression):
    def partition_specs(self, state):
        return {"params": (None, "tensor")}


def test_a_mesh_splits_the_state_within_a_slice_as_the_specs_say_and_devices_share_rows(either_compiler):
    fit = predict(FitSpec(SplitRegression, False, {"fsdp": 2, "tensor": 2}, num_slices=2), V4_8, 12)
    assert fit.parameter_bytes == 512 * 256 * 4 // 2
    assert fit.batch_bytes == 3 * (512 + 256) * 4
    assert "data=2 x fsdp=2 x tensor=2" in fit.table()
    with pytest.raises(InputError, match=r"params.*has no axis tensor"):
        predict(FitSpec(SplitRegression, False, {"fsdp": -1}), V4_8, 4)


def test_the_searches_follow_the_mesh(one_process):
    # Of 30.75 GiB, the state takes 20, and two devices share each row.
    spec, lines = FitSpec(partial(Ballast, 40, 3), False, {"fsdp": -1, "tensor": 2}), []
    assert largest_batch(spec, V4_8, lines.append).batch_size == 3 * 2
    spec = FitSpec(partial(Ballast, 1, 1), False, {"fsdp": -1, "tensor": 8})
    assert smallest_slices(spec, 1, lines.append, [GENERATIONS["v4"]])["v4"].shape.name == "v4-16"


def test_a_step_too_large_for_the_chips_and_for_this_machine_is_an_answer(either_compiler):
    fit = predict(FitSpec(partial(Ballast, 500, 2), sharded=False), V4_8, 4)
    assert not fit.fits
    assert fit.bytes_needed == pytest.approx(502 * GIB, rel=1e-4)
    assert fit.parameter_bytes == 500 * GIB
    assert fit.flops_per_step is not None
    assert fit.diagnosis().cause is Cause.HBM_EXHAUSTED
    assert "RESOURCE_EXHAUSTED" in fit.diagnosis().evidence


def test_a_workloads_exception_comes_with_its_traceback(either_compiler):
    class Misspelt(Regression):
        def step(self, state, batch):
            return state["parmas"]

    with pytest.raises(GangError) as raised:
        predict(FitSpec(Misspelt, sharded=True), V4_8, 4)
    assert raised.value.diagnosis.cause is Cause.USER_ERROR
    assert raised.value.diagnosis.summary == "KeyError: 'parmas'"
    assert 'return state["parmas"]' in raised.value.diagnosis.evidence


def test_a_missing_libtpu_says_how_to_install_it(tmp_path, monkeypatch):
    (tmp_path / "libtpu.py").write_text("raise ModuleNotFoundError(\"No module named 'libtpu'\")")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r'pip install "\.\[fit\]"'):
        predict(FitSpec(Regression, sharded=True), V4_8, 4)


def test_the_largest_batch_is_found_in_few_compiles(one_process):
    lines = []
    fit = largest_batch(FitSpec(partial(Ballast, 40, 3), sharded=True), V4_8, lines.append)
    # Of 30.75 GiB, the state takes 10.
    assert fit.batch_size == 6 * 4
    assert fit.fits
    assert any("A batch of 28 does not fit" in line for line in lines)
    assert sum(line.startswith("Compiling") for line in lines) <= 3


def test_no_batch_is_compiled_when_the_state_rules_all_out(either_compiler):
    lines = []
    assert largest_batch(FitSpec(partial(Ballast, 40, 3), sharded=False), V4_8, lines.append) is None
    assert lines == ["Sizing the state.", "No batch fits on v4-8: the state alone takes 40.00 GiB a device."]


def test_the_smallest_slices_are_found_in_few_compiles(one_process):
    lines = []
    spec = FitSpec(partial(Ballast, 200, 10), sharded=True)
    found = smallest_slices(spec, 32, lines.append, [GENERATIONS["v4"], GENERATIONS["v5e"]])
    # 520 GiB in all: more than a v4-32 has, or a v5e-32, the largest v5e to divide the batch.
    assert found["v4"].shape.name == "v4-64"
    assert found["v4"].fits
    assert found["v5e"] is None
    assert [line.split()[-1] for line in lines if line.startswith("Compiling")] == ["v4-16.", "v4-64.", "v5e-16."]


def witness(names):
    """Runs in the compiler's process."""
    from jax.experimental import topologies

    from tpu_ray.fit.compiler import devices_of

    seen = {}
    for shape in map(resolve_slice, names):
        devices = devices_of(shape)
        # We tell the compiler how many chips a host has. For a pod, where there is no choice, ask it instead.
        target = f"{shape.generation.name}:{shape.topology_name}"
        untold = topologies.get_topology_desc(target, "tpu").devices if shape.hosts > 1 else devices
        hosts = len({device.process_index for device in untold})
        seen[shape.name] = [hosts, len(devices), devices[0].device_memory_bytes_limit / GIB]
    return seen


@pytest.mark.compiler
def test_the_slice_catalogue_agrees_with_the_compiler(compiler):
    shapes = [shape for own in map(shapes_of, GENERATIONS.values()) for shape in (*own[:10], own[-1])]
    expected = {}
    for shape in shapes:
        # The catalogue has one figure a generation, to two decimals. The compiler keeps 512 bytes back for each device.
        hbm_gib = (shape.hbm_bytes_per_device - 512 * shape.devices) / GIB
        expected[shape.name] = [shape.hosts, shape.devices, pytest.approx(hbm_gib, abs=0.005)]
    assert compiler(witness, list(expected)) == [expected]


def test_sizing_the_state_agrees_with_compiling_it(one_process):
    # 192 devices divide neither side of the weights, which are then copied to each.
    spec, shapes = FitSpec(Regression, sharded=True), [V4_8, resolve_slice("v4-384")]
    assert state_bytes(spec, shapes) == [2 * 512 * 256 * 4 // 4 + 4, predict(spec, shapes[1], 192).state_bytes]
