"""What needs no compiler: reports, checks of input, and the choice of the next batch to compile."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_ray.core.errors import Cause, InputError
from tpu_ray.fit.predict import predict
from tpu_ray.fit.report import Fit
from tpu_ray.fit.search import MAX_ROWS_PER_DEVICE, next_rows
from tpu_ray.fit.spec import FitSpec
from tpu_ray.slices.generations import GIB
from tpu_ray.slices.shape import resolve_slice

V4_32 = resolve_slice("v4-32")
LIMIT = 30 * GIB


def needing(bytes_needed, **changes):
    parts = {"parameter_bytes": GIB, "optimizer_bytes": 2 * GIB, "other_state_bytes": 0, "batch_bytes": GIB}
    fit = Fit(V4_32, 1, 64, True, bytes_needed <= LIMIT, bytes_needed, LIMIT, **parts, flops_per_step=8.8e15)
    return replace(fit, **changes)


def test_the_table_and_json_show_each_part_against_the_limit():
    fit = needing(15 * GIB)
    lines = [" ".join(line.split()) for line in fit.table().splitlines()]
    assert {"Optimizer state 2.00 GiB 6.7%", "Temporaries 11.00 GiB 36.7%", "Needed 15.00 GiB 50.0%"} <= {*lines}
    assert "FLOPs per step: 8.8e+15, or 2 s at the chips' peak rate" in lines
    assert fit.to_json().items() >= {"fits": True, "bytes_needed": 15 * GIB, "bytes_limit": LIMIT}.items()


def test_a_lower_bound_says_that_it_is_one():
    fit = needing(4 * GIB, lower_bound=True, flops_per_step=None)
    assert fit.temporary_bytes is None
    assert "lower bound" in fit.table()
    assert "may fit on v4-32: each device needs at least 4.00 GiB" in str(fit)


@pytest.mark.parametrize(
    ("changes", "offered"),
    [
        ({}, ["fit.search=batch", "fit.search=slice"]),
        ({"batch_size": 16}, ["fit.search=slice"]),
        ({"parameter_bytes": LIMIT}, ["fit.search=slice"]),
        ({"parameter_bytes": LIMIT, "sharded": False}, ["train.sharding=fsdp", "fit.search=slice"]),
    ],
)
@pytest.mark.usefixtures("pipeline_spellings")
def test_the_fix_offers_only_what_could_help(changes, offered):
    diagnosis = needing(40 * GIB, **changes).diagnosis()
    assert diagnosis.cause is Cause.HBM_EXHAUSTED
    assert [f for f in ("train.sharding=fsdp", "fit.search=batch", "fit.search=slice") if f in diagnosis.fix] == offered


@pytest.mark.parametrize(
    ("batch_size", "num_slices", "message"),
    [
        (20, 1, "train.batch_size is 20.*16 devices of v4-32. Use 16 or 32"),
        (16, 2, "32 devices"),
        (0, 1, "batch_size must be above 0"),
        (16, 0, "num_slices must be above 0"),
    ],
)
@pytest.mark.usefixtures("pipeline_spellings")
def test_a_bad_batch_is_refused(batch_size, num_slices, message):
    with pytest.raises(InputError, match=message):
        predict(FitSpec(object, sharded=True, num_slices=num_slices), V4_32, batch_size)


def search(needs):
    tried = {}
    while rows := next_rows(tried):
        assert rows not in tried
        tried[rows] = needing(needs(rows))
    return max((rows for rows, fit in tried.items() if fit.fits), default=0), len(tried)


@given(st.integers(1, 50_000), st.integers(4 * GIB, 29 * GIB))
def test_needs_that_grow_in_a_line_take_few_compiles(most, fixed):
    found, compiles = search(lambda rows: fixed + rows * (LIMIT - fixed) // most)
    assert most * 0.99 <= found <= most
    assert compiles <= 7


@given(st.integers(0, 5000), st.sampled_from([4 * GIB, LIMIT]), st.sampled_from([LIMIT + 1, 1000 * LIMIT]))
def test_needs_that_say_nothing_of_the_answer_still_lead_to_it(most, below, above):
    found, compiles = search(lambda rows: below if rows <= most else above)
    assert most * 0.99 <= found <= most
    assert compiles <= 30


def test_the_search_has_a_ceiling():
    assert search(lambda rows: 4 * GIB)[0] == MAX_ROWS_PER_DEVICE
