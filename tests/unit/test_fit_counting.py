"""FLOPs, the roles in a state, and the compiler's refusals. JAX only traces here; libtpu is not loaded."""

import numpy as np
import pytest

from tests.unit.test_jax_lm import rows, workload

pytestmark = pytest.mark.slow

SQUARE = np.zeros((8, 8), np.float32)
PRODUCT = 2 * 8**3


@pytest.fixture
def jax():
    import jax

    return jax


def flops(function, *arguments):
    import jax

    from tpu_ray.fit.flops import count_flops

    return count_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def step_flops(**changes):
    import jax

    lm = workload(**changes)
    return flops(lm.step, jax.eval_shape(lambda: lm.init(0)), lm.batch(rows(1))).count


def test_every_scanned_layer_is_counted():
    layer_weights = 64 * (64 + 32 + 32) + 64 * 64 + 3 * 64 * 128
    per_token = 6 * (3 * layer_weights + 256 * 64) + 3 * 12 * 64 * 64
    assert step_flops(num_layers=3) == step_flops(num_layers=3, scan_layers=False) == 32 * 64 * per_token


def test_what_is_computed_again_is_counted_again():
    assert 1.2 < step_flops(remat=True) / step_flops() < 4 / 3


def test_products_and_convolutions_agree_with_xla(jax):
    def function(images, kernel):
        features = jax.lax.conv_general_dilated(images, kernel, (2, 2), "VALID", feature_group_count=2)
        return jax.numpy.einsum("bcij,bdij->bcd", features, features)

    arguments = np.zeros((2, 4, 9, 9), np.float32), np.zeros((6, 2, 3, 3), np.float32)
    assert flops(function, *arguments).count == jax.jit(function).lower(*arguments).cost_analysis()["flops"]


def test_branches_count_the_larger_and_open_loops_say_so(jax):
    branches = flops(lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x), SQUARE)
    assert (branches.count, branches.lower_bound) == (2 * PRODUCT, False)
    loop = flops(lambda x: jax.lax.while_loop(lambda y: y[0, 0] < 1, lambda y: y @ y, x), SQUARE)
    assert (loop.count, loop.lower_bound) == (PRODUCT, True)


def test_work_split_by_device_block_or_expert_is_counted_whole(jax):
    from jax.experimental import pallas

    def kernel(left, right, out):
        out[...] = left[...] @ right[...]

    two_rows = pallas.BlockSpec((2, 8), lambda block: (block, 0))
    by_block = pallas.pallas_call(
        kernel, SQUARE, grid=(4,), in_specs=[two_rows, pallas.BlockSpec()], out_specs=two_rows
    )
    mesh = jax.sharding.AbstractMesh((4,), ("data",))
    by_device = jax.shard_map(jax.numpy.dot, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    assert flops(by_block, SQUARE, SQUARE).count == PRODUCT
    assert flops(by_device, SQUARE, SQUARE).count == PRODUCT
    assert flops(jax.lax.ragged_dot, SQUARE, np.stack([SQUARE] * 2), np.int32([3, 5])).count == PRODUCT


def test_usual_states_are_sorted_by_role(jax):
    import optax
    from flax.training.train_state import TrainState

    from tpu_ray.fit.state import state_bytes_by_role
    from tpu_ray.frameworks.jax.state import place_state, state_arrays
    from tpu_ray.slices.layout import Layout

    def by_role(make_state):
        state = jax.eval_shape(make_state)
        return tuple(
            state_bytes_by_role(state_arrays(state), place_state(None, state, Layout.of(None, False, 1))).values()
        )

    weights, adam = {"mu": {"kernel": SQUARE}}, optax.adam(0.1)
    assert by_role(lambda: TrainState.create(apply_fn=None, params=weights, tx=adam)) == (256, 516, 4)
    assert by_role(lambda: (SQUARE, adam.init(SQUARE), jax.random.key(0))) == (256, 516, 8)
    assert by_role(lambda: {"model": SQUARE, "optimizer_state": {"model": SQUARE}, "ema": SQUARE}) == (256, 256, 256)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("the total memory required for HLO temporaries (1.50T) exceeds available HBM (30.75G).", 3 * 2**39),
        ("Ran out of memory in memory space hbm. Used 40.25G of 30.75G hbm.", 161 * 2**28),
        ("Allocation (size=68719476736) would exceed memory (size=34359738368) :: [space=hbm, size=0x1]", 2**36),
        ("Allocation (size=68719476736) would exceed memory (size=16777216) :: [space=vmem, size=0x1]", None),
        ("Ran out of memory in memory space vmem. Used 20.00M of 16.00M vmem.", None),
    ],
)
def test_only_a_refusal_for_hbm_gives_a_figure(message, expected):
    from tpu_ray.fit.compiler import bytes_in_refusal

    assert bytes_in_refusal(message, argument_bytes=0) == expected
