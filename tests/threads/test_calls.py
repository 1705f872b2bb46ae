"""The dispatcher, with answers and failures in orders that a real pod rarely brings."""

import signal
import sys
import threading
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpu_ray
from tests.failures import failure_of
from tests.standins.numpy_framework import all_gather
from tests.standins.thread_hosts import here, point, sleep
from tests.standins.thread_pod import ThreadPod
from tests.threads.jobs import FAULTS, rank
from tests.waiting import wait_until
from tpu_ray.gang.calls import Kind
from tpu_ray.host.actor import MAX_CALLS


def meet():
    point("call")
    return all_gather("meet", rank())


def fail_on(*ranks):
    if rank() in ranks:
        raise ValueError("mine")


def exit_cleanly():
    here.runtime.kill(0)


def delay_answers(pod, *ranks):
    """The clock stands still meanwhile."""
    pod.clock.limit = pod.clock.now()
    for own in ranks:
        pod.actor(own).delayed = []
    return [pod.actor(own).delayed for own in ranks]


def deliver(pod, answers):
    with pod.changed:
        for own in range(pod.gang.num_hosts):
            pod.actor(own).delayed = None
        for answer in answers:
            answer()
        pod.clock.limit = float("inf")


@given(st.permutations(range(2 * MAX_CALLS)))
def test_answers_may_arrive_in_any_order(order):
    with ThreadPod() as pod:
        first, second = delay_answers(pod, 0, 1)
        calls = [pod.gang.submit(lambda number: (number, rank()), number) for number in range(MAX_CALLS + 2)]
        wait_until(lambda: len(first + second) == len(order))
        assert not any(call.done() for call in calls)
        deliver(pod, [(first + second)[index] for index in order])
        assert [call.result() for call in calls] == [[(number, 0), (number, 1)] for number in range(len(calls))]


def test_an_exit_that_overtakes_the_last_reply_does_not_fail_that_call(pod):
    [late] = delay_answers(pod, 1)
    call = pod.gang.submit(rank)
    wait_until(lambda: late and not pod.actor(0)._calls)
    pod.actor(1).runtime.kill()
    deliver(pod, late)
    assert call.result() == [0, 1]
    found = failure_of(pod.gang.run, rank)
    assert (found.cause, found.hosts) == ("host_crashed", [1])


def test_a_script_may_end_on_one_host_before_another_has_answered_an_earlier_call(pod):
    [late] = delay_answers(pod, 0)
    earlier = pod.gang.submit(rank)
    script = pod.controller.submit(exit_cleanly, kind=Kind.SCRIPT)
    wait_until(lambda: len(late) >= 2 and 1 in pod.controller.dispatcher._calls[-1].replies)
    deliver(pod, late)
    assert (earlier.result(), script.result()) == ([0, 1], [None, None])


def test_a_reply_may_take_many_heartbeats_to_arrive(pod):
    [late] = delay_answers(pod, 1)
    call = pod.gang.submit(rank)
    pod.clock.limit += 5 * pod.controller.spec.timeouts.heartbeat_s
    wait_until(lambda: pod.clock.now() >= pod.clock.limit)
    deliver(pod, late)
    assert call.result() == [0, 1]


def test_a_driver_that_was_suspended_blames_no_host(pod):
    pod.actor(1).silent = True
    pod.clock.sleep(3600)
    pod.clock.limit = pod.clock.now() + 5
    pod.at("call", 0, FAULTS["stall"])
    call = pod.gang.submit(meet)
    wait_until(lambda: call.done() or pod.clock.now() >= pod.clock.limit)
    assert not call.done()


@pytest.mark.parametrize("peers_complain", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause", "within_s"),
    [
        ("kill", "host_crashed", 0.5),
        ("sigterm", "preempted", 0.5),
        ("dead actor", "host_crashed", 0.5),
        ("lost node", "host_lost", 1.5),
        ("silent node", "host_lost", 18),
        ("outage", "storage_error", 3),
    ],
)
def test_the_host_that_failed_is_named_and_not_those_that_waited_for_it(fault, cause, within_s, peers_complain):
    with ThreadPod("v4-32", peers_complain=peers_complain) as pod:
        pod.at("call", 2, FAULTS[fault])
        began, found = pod.clock.now(), failure_of(pod.gang.run, meet)
        assert (found.cause, found.hosts) == (cause, [2])
        assert pod.clock.now() - began <= within_s
        assert failure_of(pod.gang.run, rank).summary == found.summary
        if cause == "host_lost":
            assert failure_of(pod.gang.restart).hosts == [2]
        else:
            pod.gang.restart()
            assert pod.gang.run(meet) == [[0, 1, 2, 3]] * 4


def test_complaints_that_arrive_before_the_crash_is_heard_of_do_not_take_the_blame():
    with ThreadPod("v4-32", peers_complain=True) as pod:
        pod.clock.limit = pod.clock.now() + 3

        def die_unheard(runtime):
            runtime.actor.silent = True
            runtime.kill()

        pod.at("call", 2, die_unheard)
        call = pod.gang.submit(meet)
        wait_until(lambda: pod.clock.now() >= pod.clock.limit)
        assert not call.done()
        with pod.changed:
            pod.actor(2).silent = False
            pod.actor(2).answer()
        found = failure_of(call.result)
    assert (found.cause, found.hosts) == ("host_crashed", [2])


@pytest.mark.parametrize(("fault", "cause"), [("kill", "host_crashed"), ("lost node", "host_lost")])
def test_hosts_that_fail_together_are_all_named(fault, cause):
    with ThreadPod("v4-32") as pod:
        with pod.changed:
            for own in (1, 3):
                FAULTS[fault](pod.actor(own).runtime)
        found = failure_of(pod.gang.run, meet)
    assert (found.cause, found.hosts) == (cause, [1, 3])


def test_a_node_that_goes_just_after_its_runtime_is_the_cause(pod):
    with pod.changed:
        pod.actor(1).runtime.kill()
        pod.actor(1).lose_node()
    found = failure_of(pod.gang.run, rank)
    assert (found.cause, found.hosts) == ("host_lost", [1])


@pytest.mark.parametrize("raising", [(0,), (0, 1)])
def test_an_exception_keeps_the_runtimes_if_no_host_is_left_waiting(pod, raising):
    found = failure_of(pod.gang.run, fail_on, *raising)
    assert (found.cause, found.hosts) == ("user_error", list(raising))
    assert pod.gang.run(rank) == [0, 1]
    assert len(pod.runtimes) == 2


def test_an_exception_stops_the_runtimes_if_a_device_is_left_waiting(pod):
    pod.at("wait_for_devices", 1, FAULTS["stall"])
    assert failure_of(pod.gang.run, fail_on, 0).hosts == [0]
    assert "restart()" in failure_of(pod.gang.run, rank).fix


def test_an_exception_stops_the_runtimes_if_later_calls_have_been_sent(pod):
    held = delay_answers(pod, 0, 1)
    calls = [pod.gang.submit(fail_on, 0), pod.gang.submit(rank)]
    wait_until(lambda: len(held[0] + held[1]) == 4)
    deliver(pod, held[0] + held[1])
    assert [failure_of(call.result).hosts for call in calls] == [[0], [0]]
    assert "restart()" in failure_of(pod.gang.run, rank).fix


def test_a_calls_time_counts_from_when_those_before_it_have_ended(pod):
    calls = [pod.gang.submit(sleep, seconds, timeout_s=10) for seconds in (8, 8, 12)]
    assert calls[0].result() == calls[1].result() == [None, None]
    assert "did not return within 10 s" in failure_of(calls[2].result).summary


def test_a_silent_call_only_brings_warnings_at_ever_longer_gaps():
    with ThreadPod(silence_s=10) as pod:
        pod.at("call", 1, FAULTS["stall"])
        pod.clock.limit = pod.clock.now() + 50
        call = pod.gang.submit(meet)
        wait_until(lambda: pod.clock.now() >= pod.clock.limit)
        assert not call.done()
        assert [warning.hosts for warning in pod.seen.warnings] == [[1]] * 3
        assert [round(event["time"], -1) for event in pod.events("warning")] == [10, 20, 40]
    assert "released" in failure_of(call.result).summary


def test_a_call_that_reports_its_steps_is_watched_as_training_is(pod):
    def loop():
        for step in range(1, 6):
            point("call")
            all_gather(step, None)
            tpu_ray.report(step, loss=1)

    pod.at("call", 0, FAULTS["stall"], visit=4)
    found = failure_of(pod.gang.run, loop)
    assert (found.cause, found.hosts) == ("host_stalled", [0])
    assert "no step has finished for 20 s" in found.summary


def test_a_host_that_never_starts_is_named(pod):
    pod.at("start", 1, FAULTS["stall"])
    found = failure_of(pod.gang.restart)
    assert (found.cause, found.hosts) == ("host_missing", [1])


def test_a_signal_that_does_not_wake_the_waiting_thread_still_interrupts_it(pod):
    def callers():
        return [frame.name for frame in traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])]

    def interrupt(runtime):
        wait_until(lambda: callers()[-3:] == ["result", "exception", "wait"])
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        runtime.hang()

    pod.clock.limit = pod.clock.now()
    pod.at("call", 0, interrupt)
    pending = pod.gang.submit(meet)
    with pytest.raises(KeyboardInterrupt):
        pending.result()
    assert not pending.done()
