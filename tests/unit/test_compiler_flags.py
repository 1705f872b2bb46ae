"""The CPU's compiler refuses a TPU's flags through the same code of XLA's with which libtpu refuses unknown ones."""

import logging

import numpy as np
import pytest

from pipelines.workloads.tpu_flags import recipe_flags
from tests.standins.chips import devices_of
from tests.unit.test_jax_engine import BATCH, engine_for
from tpu_ray.slices.shape import resolve_slice

pytestmark = pytest.mark.slow


class WithFlags:
    def __init__(self, **flags):
        self._compiler_flags = lambda device_kind: flags

    def init(self, seed):
        return np.float32(1)

    def step(self, state, batch):
        return state + 1, {"loss": batch.sum() * state}


@pytest.fixture(autouse=True)
def _as_jax_leaves_them_on_a_tpu(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", " --xla_tpu_use_enhanced_launch_barrier=true")


def warnings_of_a_step(workload, caplog):
    engine = engine_for(workload)
    engine.program("step", BATCH)
    with caplog.at_level(logging.WARNING, "tpu_ray"):
        engine.compile("step", BATCH)
    engine.initialize()
    assert engine.dispatch("step", BATCH)()["loss"] == pytest.approx(BATCH.sum())
    return [record.getMessage() for record in caplog.records if record.name == "tpu_ray"]


def test_refused_flags_are_named_and_the_others_hold(caplog, tmp_path):
    flags = recipe_flags("TPU v6 lite")
    said = warnings_of_a_step(WithFlags(**flags, xla_dump_to=tmp_path, xla_dump_hlo_as_text=True), caplog)
    assert len(said) == len(flags)
    assert all(any(f"without {name}, " in warning for warning in said) for name in flags)
    assert list(tmp_path.glob("*step*.txt"))


def test_the_users_own_flags_replace_ours(caplog, monkeypatch):
    monkeypatch.setenv(
        "LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=1 --xla_tpu_use_enhanced_launch_barrier=true"
    )
    assert warnings_of_a_step(WithFlags(xla_tpu_unknown=True), caplog) == []


def test_a_failure_that_names_no_flag_drops_them_all_and_one_without_flags_is_raised(caplog):
    import jax

    from tpu_ray.frameworks.jax.flags import compile_with

    class Lowered:
        fits_without = True

        def compile(self, options=None):
            if options or not self.fits_without:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.")
            return "compiled"

    assert compile_with(Lowered(), {"xla_a": "True", "xla_b": "1"}) == "compiled"
    Lowered.fits_without = False
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        compile_with(Lowered(), {"xla_a": "True"})
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "tpu_ray"]
    assert "without xla_a, xla_b, " in warning


def test_a_program_cached_with_other_flags_is_not_reused():
    def key(**flags):
        engine = engine_for(WithFlags(**flags))
        engine.program("step", BATCH)
        return engine.cache_key("step", BATCH)

    assert key(xla_a=True) == key(xla_a=True) != key(xla_a=False)


@pytest.mark.parametrize("name", ["v4-32", "v5e-16", "v5p-16", "v6e-16", "tpu7x-8"])
def test_the_built_in_workloads_have_flags_for_each_generation_and_none_for_the_cpu(name):
    from pipelines.workloads.finetune import Finetune
    from pipelines.workloads.jax_lm import JaxLm
    from tpu_ray.frameworks.jax.flags import flags_of

    for workload in (JaxLm, Finetune):
        assert (
            flags_of(workload, devices_of(resolve_slice(name))[0].device_kind)["xla_enable_async_all_gather"] == "True"
        )
        assert flags_of(workload, "cpu") == {}
