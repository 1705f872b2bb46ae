"""A run goes on with the slices that are left, and takes others back. The stand-in's bits are the same at any size."""

import errno
import threading
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.exceptions import GetTimeoutError

import tpu_ray
from tests.failures import failure_of
from tests.standins.thread_hosts import sleep
from tests.standins.thread_pod import ThreadPod
from tests.threads import jobs
from tests.threads.jobs import FAULTS, STEPS, Linear, assert_same_training, raising, restores
from tests.threads.test_input import Streamed
from tests.waiting import wait_until

# The hosts pause every other step, so that a run grows soon after it can.
train = partial(jobs.train, snapshot_every=3, mesh={"fsdp": -1}, backoff_s=0, eval_every=2, check_every=2)
elastic = partial(ThreadPod, num_slices=2, min_slices=1, stock=2)


def is_watching():
    return any(thread.name == "tpu-ray-slices" for thread in threading.enumerate())


def a_slice_appears(runtime):
    runtime.pod.stock += 1
    wait_until(lambda: not is_watching())


def time_out(actor):
    raise GetTimeoutError


def sizes(pod):
    return [event["num_slices"] for event in pod.events("resized")]


def supply(pod, count=1):
    """While the run waits. Gives the slices that it held meanwhile."""
    held = []

    def arrive(own):
        held.append(own)
        pod.stock += count

    pod.while_waiting.append(arrive)
    return held


@pytest.mark.parametrize("lost", [0, 3])
def test_two_slices_then_one_then_two(undisturbed, lost):
    with elastic() as pod:
        pod.at("step", 1, a_slice_appears, visit=14)
        result = train(pod, fault=f"slice_loss:host{lost}:step8")
        assert pod.held == ["slice-0" if lost else "slice-1", "slice-2"]
    assert_same_training(undisturbed, result, pod)
    assert ([cause for cause, _ in pod.restarts], sizes(pod), pod.held) == (["host_lost"], [1, 2], [])
    [(shrunk_at, _), (grown_at, source)] = restores(pod)
    assert (shrunk_at, source) == (6, "peer")
    assert len(pod.losses) == STEPS + 1, "Step 7 is repeated, and no step is for growing."
    by_step = {event["step"]: event["metrics"]["train/num_slices"] for event in pod.events("step")}
    assert by_step == {step: 1 if 6 < step <= grown_at else 2 for step in range(1, STEPS + 1)}
    assert pod.visits[0, "compile"] == 4, "The step and `evaluate`, once for each size."


def test_it_starts_with_what_there_is_and_the_state_is_split_anew_for_the_newcomer(undisturbed):
    with elastic(stock=1) as pod:
        pod.at("step", 0, a_slice_appears, visit=5)
        result = train(pod, mesh=None, sharding="fsdp")
    assert "Starting with 1 of 2 slices" in pod.seen.said
    assert (sizes(pod), len(pod.losses), result.restarts) == ([2], STEPS, 0)
    assert [source for _, source in restores(pod)] == ["peer"]
    assert_same_training(undisturbed, result, pod)


def test_a_state_that_was_split_across_slices_comes_from_storage(undisturbed, tmp_path):
    with elastic() as pod:
        pod.at("start_save", 0, lambda runtime: pod.actor(3).lose_node(), visit=2)
        result = train(pod, mesh=None, sharding="fsdp", checkpoint_dir=tmp_path, checkpoint_every=5)
    assert (restores(pod), sizes(pod)) == ([(5, "storage")], [1])
    assert_same_training(undisturbed, result, pod)


def test_without_snapshots_it_grows_through_storage_or_not_at_all(undisturbed, tmp_path):
    with elastic(stock=1) as pod:
        pod.at("step", 0, a_slice_appears, visit=5)
        result = train(pod, snapshot_every="off", checkpoint_dir=tmp_path, checkpoint_every=100)
    assert ([source for _, source in restores(pod)], len(pod.losses)) == (["storage"], STEPS)
    assert_same_training(undisturbed, result, pod)
    with elastic(stock=1) as pod:
        pod.at("step", 0, a_slice_appears, visit=5)
        train(pod, snapshot_every="off")
    assert sizes(pod) == []
    assert any(line.startswith("No further slice can be taken") for line in pod.seen.said)


def test_without_min_slices_it_is_all_or_nothing(undisturbed, tmp_path):
    with elastic(min_slices=None) as pod:
        held = supply(pod, 2)
        result = train(pod, fault="slice_loss:host0:step11", checkpoint_dir=tmp_path)
    assert (held, sizes(pod), [source for _, source in restores(pod)]) == ([[]], [], ["storage"])
    assert "train/num_slices" not in pod.events("step")[0]["metrics"]
    assert_same_training(undisturbed, result, pod)


def test_a_spare_slice_takes_the_place_of_a_lost_one_and_is_filled_from_the_survivor(undisturbed):
    with elastic(min_slices=None, stock=3) as pod:
        assert_same_training(undisturbed, train(pod, fault="slice_loss:host0:step11"), pod)
        assert (pod.held, restores(pod), sizes(pod)) == (["slice-1", "slice-2"], [(9, "peer")], [])


class TooLargeForOne(Linear):
    def init(self, seed):
        if tpu_ray.current_host().num_hosts < 4:
            raise RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 40G of 30.75G hbm.")
        return super().init(seed)


@pytest.mark.parametrize(("workload", "why"), [(Streamed, "batch_iterator"), (TooLargeForOne, "memory")])
@pytest.mark.parametrize("stock", [1, 2])
def test_it_waits_and_says_why_if_it_cannot_run_on_fewer(undisturbed, workload, why, stock):
    with elastic(stock=stock) as pod:
        held = supply(pod)
        result = train(pod, workload, fault=["slice_loss:host0:step11"] * (stock == 2))
    [said] = [line for line in pod.seen.said if line.startswith("The run can't go on with 1 of 2 slices: ")]
    assert why in said
    assert (held, restores(pod)) == ([[f"slice-{stock - 1}"]], [(9, "peer")] * (stock == 2))
    assert 1 not in sizes(pod)
    assert_same_training(undisturbed, result, pod)


def test_a_size_among_which_the_batch_does_not_divide_is_passed_over():
    with ThreadPod() as pod:
        undisturbed = jobs.train(pod, batch_size=32)
    with elastic(num_slices=4, stock=4) as pod:
        result = train(pod, batch_size=32, fault=["slice_loss:host2:step8", "kill:host7:step12"])
        assert (sizes(pod), pod.held) == ([2], ["slice-0", "slice-2"])
    assert "No kill is rehearsed at step 12: there is now no host 7" in pod.seen.said
    assert_same_training(undisturbed, result, pod)


def test_when_the_wait_runs_out_the_run_ends_and_holds_nothing():
    with elastic() as pod:
        assert failure_of(train, pod, Streamed, fault="slice_loss:host0:step11").cause == "slice_busy"
        assert pod.held == []


@pytest.mark.parametrize("trouble", ["bad host", "no copy"])
def test_a_newcomer_that_does_not_work_does_not_cost_the_run(undisturbed, trouble):
    with elastic(stock=1) as pod:
        pod.at("step", 0, a_slice_appears, visit=5)
        if trouble == "bad host":
            pod.at("load", 3, raising(errno.EACCES))
        else:
            pod.asked["slice-0-1", "lend"] = [time_out]
        result = train(pod)
        assert (pod.held, sizes(pod), len(pod.losses)) == (["slice-0"], [], STEPS)
    assert "goes on without the slice that it has just taken" in pod.seen.warnings[0].summary
    assert_same_training(undisturbed, result, pod)


def test_a_slice_that_another_job_takes_first_costs_no_restart(undisturbed):
    with elastic(stock=1) as pod:
        pod.at("step", 0, a_slice_appears, visit=5)
        pod.at("step", 0, lambda runtime: setattr(pod, "stock", 0), visit=5)
        assert_same_training(undisturbed, train(pod), pod)
    assert (len(pod.runtimes), sizes(pod)) == (2, [])


def test_a_slice_that_comes_and_goes_is_not_taken_until_it_has_stayed(undisturbed):
    def stock_for(count, seconds):
        def action(runtime):
            for wait_s in (0, seconds):
                pod.stock = count
                sleep(wait_s)
                looks = pod.looks
                wait_until(lambda looks=looks: pod.looks > looks + 1 or not is_watching())

        return action

    with elastic(stock=1) as pod:
        for visit, count, seconds in ((3, 1, 3), (4, 0, 1), (5, 1, 3), (6, 0, 1), (13, 1, 6)):
            pod.at("step", 0, stock_for(count, seconds), visit)
        assert_same_training(undisturbed, train(pod, backoff_s=5), pod)
    assert [step for step, _ in restores(pod)] == [14]


def test_a_slice_on_which_the_run_gets_no_further_is_given_up(undisturbed):
    with elastic() as pod:
        assert_same_training(undisturbed, train(pod, fault=["kill:host3:step8"] * 3), pod)
        assert (pod.held, sizes(pod)) == (["slice-0"], [1])


POINTS = ["start", "load", "compile", "step", "copy_shards", "load_shards", "checksums", "start_save", "write_state"]
places = st.tuples(st.sampled_from(POINTS), st.integers(0, 3), st.sampled_from(list(FAULTS)), st.integers(1, 5))
copies = st.tuples(
    st.sampled_from([f"slice-{index}-{worker}" for index in (1, 2) for worker in (0, 1)]),
    st.sampled_from(["holds", "index", "lend", "begin_fetch", "go_on_fetching"]),
    st.sampled_from(["die", "lose_node"]),
)


@settings(max_examples=60)
@given(st.lists(places, max_size=3), st.lists(copies, max_size=2), st.booleans())
def test_any_few_faults_during_snapshots_copies_and_resizes_are_survived(
    tmp_path_factory, undisturbed, faults, during_copies, saves
):
    with elastic() as pod:
        for _ in range(6):
            supply(pod)
        pod.at("step", 1, a_slice_appears, visit=14)
        for name, rank, fault, visit in faults:
            pod.at(name, rank, FAULTS[fault], visit)
        for node, method, fault in during_copies:
            pod.asked[node, method] = [lambda actor, fault=fault: getattr(actor, fault)()]
        folder = tmp_path_factory.mktemp("saved") if saves else None
        result = train(pod, fault="slice_loss:host0:step8", checkpoint_dir=folder, max_without_progress=9)
        assert pod.held == [live.name for live in pod.controller.slices]
    assert_same_training(undisturbed, result, pod)
    assert pod.held == []
