"""Hosts that really diverge, lag or hang, while they train."""

import math
from functools import partial

import pytest

import tpu_ray
from tests.failures import failure_of
from tests.pod.test_train import events_of, quirky
from tests.threads.jobs import saved_steps
from tpu_ray.deploy.connect import joined

config = partial(tpu_ray.TrainConfig, steps=10, batch_size=32, max_failures=0)


@pytest.fixture(scope="module")
def shared_gang(two_v4_16):
    with joined(two_v4_16), tpu_ray.reserve("v4-16", timeouts={"stall_s": 3, "slow_phase_s": 60}) as gang:
        yield gang


def test_the_pipeline_names_the_one_host_of_four_whose_program_differs(user, v4_32):
    job = ("slice=v4-32", f"cluster={v4_32}", "pipeline.stages=[train]", "runtime.env.QUIRK=other_rate")
    run = user.small_job(*job).finish(1)
    found = run.summary["diagnosis"]
    assert (found["cause"], found["hosts"]) == ("program_mismatch", [1])
    assert "1.000000e-01" in found["evidence"]
    assert found["fix"] in run.stderr
    logged = user.mlflow().get_run(run.summary["mlflow_run_id"]).data.params
    assert "workload.learning_rate" in logged
    assert not [name for name in logged if "model." in name]


@pytest.mark.parametrize(
    ("quirk", "cause", "hosts", "evidence"),
    [
        ("own_shape", "program_mismatch", [1], "host 1: float32[16, 6, 64]\nthe rest: float32[16, 4, 64]"),
        ("own_loss", "hosts_independent", [0, 1], "host 1: loss"),
        ("own_update", "hosts_independent", [0, 1], "params/b"),
        ("spin", "host_stalled", [1], "sum(range(10**15))"),
    ],
)
def test_a_quirk_is_diagnosed(gang, quirk, cause, hosts, evidence):
    found = failure_of(tpu_ray.train, gang, quirky(quirk=quirk), config())
    assert (found.cause, found.hosts) == (cause, hosts)
    assert evidence in found.evidence


def test_a_stopped_coordinator_is_named(gang):
    found = failure_of(tpu_ray.train, gang, quirky(quirk="stop"), config())
    assert (found.cause, found.hosts) == ("host_stalled", [1])


def test_shapes_may_change_on_all_hosts_together_and_a_slow_or_leaking_host_only_brings_warnings(gang, monkeypatch):
    warnings = []
    monkeypatch.setattr(gang._controller.observer, "warning", warnings.append)
    with events_of(gang) as events:
        tpu_ray.train(gang, quirky(quirk="buckets,slow_host,leak"), config(steps=24, memory_every_s=0))
    assert [event["step"] for event in events["step"]] == list(range(1, 25))
    assert len(events["compiled"]) == 2
    warned = {found.summary.partition(":")[0]: found.hosts for found in warnings}
    assert warned == {"steadily slower than others": [1], "memory grows steadily": [0], "memory is out of balance": [0]}


def test_a_last_update_that_is_not_finite_is_found_although_no_loss_shows_it(gang, tmp_path):
    saving = config(steps=6, sharding="fsdp", checkpoint_dir=tmp_path, checkpoint_every=5)
    with events_of(gang) as events:
        found = failure_of(tpu_ray.train, gang, quirky(quirk="nan_update"), saving)
    assert [math.isfinite(event["metrics"]["train/loss"]) for event in events["step"]] == [True] * 6
    # The state's `best` is infinite from the start.
    assert (found.cause, found.evidence) == ("diverged", "params/w")
    assert saved_steps(tmp_path) == [5]


def test_a_step_too_large_for_the_device_is_refused_before_anything_is_allocated(gang):
    import jax.numpy as jnp
    import numpy as np

    class Huge:
        def init(self, seed):
            return jnp.zeros((2**17, 2**17))

        def batch(self, rows):
            return np.zeros(len(rows), np.float32)

        def step(self, state, batch):
            return state + batch.sum(), {"loss": state[0, 0]}

    found = failure_of(tpu_ray.train, gang, Huge, config())
    assert found.cause == "hbm_exhausted"
    assert "30.75 GiB (emulated)" in found.summary


def test_a_workloads_forked_workers_can_be_terminated(gang):
    result = tpu_ray.train(gang, quirky(quirk="pool"), config())
    assert (len(result.losses), result.restarts) == (10, 0)
