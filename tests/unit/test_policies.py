"""The retry and scaling policies."""

from dataclasses import replace

import pytest

from tpu_ray.cli.scripts.execution import retry_policy
from tpu_ray.core.errors import Cause
from tpu_ray.gang.policies import Failure, RetryPolicy, ScalingPolicy


def actions(policy, history, max_per_slice=3):
    def action(so_far):
        return ScalingPolicy(max_per_slice).decide(so_far).action if policy.decide(so_far).retry else "stop"

    return [action(history[: count + 1]) for count in range(len(history))]


def crash(step, slice_id="a"):
    return Failure(Cause.HOST_CRASHED, step, slice_id)


def preemption(step):
    return Failure(Cause.PREEMPTED, step, "a", preempted=True)


@pytest.mark.parametrize(
    "cause", ["user_error", "hbm_exhausted", "program_mismatch", "hosts_independent", "cpu_fallback"]
)
def test_what_would_repeat_is_not_retried(cause):
    assert actions(RetryPolicy(), [Failure(Cause(cause), 5, "a")]) == ["stop"]


def test_the_two_budgets_are_separate():
    policy = RetryPolicy(max_failures=1, max_preemptions=2)
    history = [preemption(1), crash(2), preemption(3)]
    assert actions(policy, history) == ["restart"] * 3
    assert "failures" in policy.decide([*history, crash(4)]).reason
    assert "preemptions" in policy.decide([*history, preemption(4)]).reason


def test_restarts_that_get_no_further_end_the_run():
    policy = RetryPolicy(max_without_progress=2)
    assert actions(policy, [crash(7), crash(7), crash(8), crash(8), crash(8)], 99) == ["restart"] * 4 + ["stop"]


def test_a_slice_that_keeps_failing_is_avoided_and_a_lost_host_forces_a_move():
    history = [crash(1), crash(2), crash(3), crash(4, "b"), Failure(Cause.HOST_LOST, 5, "b", hosts_gone=True)]
    assert actions(RetryPolicy(), history) == ["restart", "restart", "prefer_move", "restart", "move"]


def waits(policy, history):
    return [policy.decide(history[: count + 1]).wait_s for count in range(len(history))]


def test_each_restart_without_progress_waits_longer_and_an_outage_from_the_first():
    policy, outage = RetryPolicy(max_without_progress=9), Failure(Cause.STORAGE_ERROR, 7, "a")
    assert waits(policy, [crash(7), crash(7), crash(7), preemption(7), crash(9)]) == [0, 5, 20, 0, 0]
    assert waits(policy, [outage] * 5) == [5, 20, 80, 300, 300]
    assert set(actions(policy, [outage] * 5)) == {"restart"}
    assert waits(policy, [crash(0), replace(crash(0), ran_s=3600)]) == [0, 0]


def test_what_cannot_pass_is_not_retried():
    for failure in (Failure(Cause.STORAGE_ERROR, 5, "a", permanent=True), Failure(Cause.DIVERGED, 5, "a")):
        assert actions(RetryPolicy(), [failure]) == ["stop"]


@pytest.mark.parametrize("failure", [crash, preemption])
def test_a_later_checkpoint_restores_the_budget_and_steps_alone_do_not(failure):
    policy = RetryPolicy(max_failures=2, max_preemptions=2)
    healthy = [replace(failure(100 * count + 50), saved_step=100 * count) for count in range(20)]
    assert set(actions(policy, healthy, 99)) == {"restart"}
    unsaved = [replace(failure(step), saved_step=100) for step in (110, 120, 130)]
    assert actions(policy, unsaved, 99) == ["restart", "restart", "stop"]


def test_each_recent_loss_makes_a_slice_wait_longer_until_it_is_taken():
    losses = [Failure(Cause.HOST_LOST, 5, "a", hosts_gone=True, time=60 * count) for count in range(7)]
    waits_s = [ScalingPolicy().steady_s([crash(1), *losses[:count]], 400) for count in range(8)]
    assert waits_s == [5, 5, 20, 80, 320, 1280, 1800, 1800]
    assert ScalingPolicy().steady_s(losses, 2100) == 5


def test_a_scripts_restarts_are_counted_together():
    policy = retry_policy(2)
    assert actions(policy, [crash(1), preemption(2), crash(3)]) == ["restart", "restart", "stop"]
