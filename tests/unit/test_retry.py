"""The retry policy."""

import pytest

from tpu_ray.diagnosis.finding import Cause
from tpu_ray.training.retry import Failure, RetryPolicy, decide


def actions(policy, history):
    return [decide(policy, history[: count + 1]).action for count in range(len(history))]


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
    assert "failures" in decide(policy, [*history, crash(4)]).reason
    assert "preemptions" in decide(policy, [*history, preemption(4)]).reason


def test_restarts_that_get_no_further_end_the_run():
    policy = RetryPolicy(max_without_progress=2, max_per_slice=99)
    assert actions(policy, [crash(7), crash(7), crash(8), crash(8), crash(8)]) == ["restart"] * 4 + ["stop"]


def test_a_slice_that_keeps_failing_is_avoided_and_a_lost_host_forces_a_move():
    history = [crash(1), crash(2), crash(3), crash(4, "b"), Failure(Cause.HOST_LOST, 5, "b", hosts_gone=True)]
    assert actions(RetryPolicy(), history) == ["restart", "restart", "prefer_move", "restart", "move"]
