import pytest

from tpu_ray.slices.inventory import EMULATED_LABEL, LiveSlice, TpuNode
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.training.rates import step_rates

COUNTS = {"loss": 1.0, "tokens": 6400.0, "model_flops": 16 * 275e12}


def slices(name, count, labels):
    return [LiveSlice("one", resolve_slice(name), [TpuNode("node", "127.0.0.1", 1, labels, {"TPU": 4})])] * count


def test_rates_are_by_the_chips_of_all_slices():
    expected = {"train/tokens_per_s": 3200, "train/tokens_per_s_per_chip": 100, "train/mfu": 0.25}
    assert step_rates(COUNTS, 2.0, slices("v4-32", 2, {})) == pytest.approx(expected)


def test_a_chip_with_two_devices_counts_once():
    assert step_rates(COUNTS, 1.0, slices("tpu7x-8", 1, {}))["train/tokens_per_s_per_chip"] == 1600


def test_the_emulator_and_a_workload_that_counts_nothing_get_no_figure_about_chips():
    assert step_rates(COUNTS, 2.0, slices("v4-32", 1, {EMULATED_LABEL: "true"})) == {"train/tokens_per_s": 3200}
    assert step_rates({"loss": 1.0}, 2.0, slices("v4-32", 1, {})) == {}
