"""Hosts that really diverge, lag or hang, while they train."""

import os
import signal

import pytest

from tests.pod.test_recovery import Gate

JOB = ("train.steps=10", "pipeline.stages=[train]", "recovery.max_failures=0")


@pytest.mark.parametrize(
    ("quirk", "cause", "hosts", "evidence"),
    [
        ("other_rate", "program_mismatch", [1], "1.000000e-01"),
        ("own_shape", "program_mismatch", [1], "host 1: float32[16, 6, 64]\nthe rest: float32[16, 4, 64]"),
        ("own_loss", "hosts_independent", [0, 1], "host 1: loss"),
        ("own_update", "hosts_independent", [0, 1], "params/b"),
        ("spin", "host_stalled", [1], "sum(range(10**15))"),
    ],
)
def test_a_quirk_is_diagnosed(user, v4_32, two_v4_16, quirk, cause, hosts, evidence):
    # Only a majority can tell which of two programs is the odd one.
    name, cluster = ("v4-32", v4_32) if quirk == "other_rate" else ("v4-16", two_v4_16)
    run = user.small_job(
        *JOB, f"slice={name}", f"cluster={cluster}", f"runtime.env.QUIRK={quirk}", "stall_timeout_s=3"
    ).finish(1)
    found = run.summary["diagnosis"]
    assert (found["cause"], found["hosts"]) == (cause, hosts)
    assert evidence in found["evidence"]
    assert found["fix"] in run.stderr


def test_a_stopped_coordinator_is_named(user, two_v4_16):
    gate = Gate(user, 6)
    run = user.small_job(*JOB, "slice=v4-16", f"cluster={two_v4_16}", *gate.overrides, "stall_timeout_s=3")
    gate.wait_for(run)
    os.kill(run.runtime_pid(1), signal.SIGSTOP)
    gate.open()
    found = run.finish(1).summary["diagnosis"]
    assert (found["cause"], found["hosts"]) == ("host_stalled", [1])


def test_shapes_may_change_on_all_hosts_together_and_a_slow_or_leaking_host_only_brings_warnings(user, two_v4_16):
    overrides = ("slice=v4-16", f"cluster={two_v4_16}", "train.steps=24", "runtime.env.QUIRK=buckets,slow_host,leak")
    run = user.small_job(*JOB, *overrides, "memory.every_s=0").finish()
    assert [step for step, _ in run.losses] == list(range(1, 25))
    assert len(run.events("compiled")) == 2
    warned = {found["summary"].partition(":")[0]: found["hosts"] for found in run.summary["findings"]}
    assert warned == {"steadily slower than others": [1], "memory grows steadily": [0], "memory is out of balance": [0]}
    assert run.summary["diagnosis"] is None


def test_a_step_too_large_for_the_device_is_refused_before_anything_is_allocated(user, v4_8):
    (user.folder / "huge.py").write_text(
        "import jax.numpy as jnp, numpy as np\n"
        "class Huge:\n"
        "    def init(self, seed): return jnp.zeros((2**17, 2**17))\n"
        "    def batch(self, rows): return np.zeros(len(rows), np.float32)\n"
        "    def step(self, state, batch): return state + batch.sum(), {'loss': state[0, 0]}\n"
    )
    run = user.small_job(
        *JOB, "slice=v4-8", f"cluster={v4_8}", "workload._target_=huge.Huge", "~workload.learning_rate"
    )
    found = run.finish(1).summary["diagnosis"]
    assert found["cause"] == "hbm_exhausted"
    assert "30.75 GiB (emulated)" in found["summary"]


def test_torch_hosts_are_compared_too(user, two_v4_16):
    job = (*JOB, "slice=v4-16", f"cluster={two_v4_16}", "workload._target_=torch_apart.Apart")
    for differ, cause in (("program", "program_mismatch"), ("weights", "hosts_independent")):
        run = user.small_job(*job, "+workload._framework_=torch_xla", f"+workload.differ={differ}").finish(1)
        assert run.summary["diagnosis"]["cause"] == cause


def test_a_workloads_forked_workers_can_be_terminated(user, two_v4_16):
    job = (*JOB, "slice=v4-16", f"cluster={two_v4_16}", "runtime.env.QUIRK=pool", "timeouts.slow_phase_s=40")
    run = user.small_job(*job).finish()
    assert (len(run.losses), run.summary["restarts"]) == (10, 0)
    assert not [name for name in user.mlflow().get_run(run.summary["mlflow_run_id"]).data.params if "model." in name]
