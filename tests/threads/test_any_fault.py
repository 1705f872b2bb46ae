"""Wherever a fault strikes, in a step, a save or a restart, the run ends as an undisturbed one does."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpu_ray
from tests.standins.thread_pod import ThreadPod
from tests.threads.jobs import FAULTS, STEPS, assert_same_training, saved_steps, train, unfinished_saves
from tpu_ray.core.errors import InputError

ON_EVERY_HOST = (
    *("start", "load", "compile", "import_compiled", "initialize", "restore", "batch", "step", "checksums"),
    *("start_save", "write_state", "written", "export", "evaluate"),
)
ON_HOST_0 = (
    "read writer.json",
    "remove commit.json",
    "remove step",
    "write json",
    "write commit.json",
    "read commit.json",
)
PLACES = [*((name, rank) for name in ON_EVERY_HOST for rank in (0, 1)), *((name, 0) for name in ON_HOST_0)]
# The folder is taken before training begins, and a failure there ends the launch.
TAKING_THE_FOLDER = [(name, 0) for name in ("write run.json", "read run.json", "write writer.json")]
CAUSES = {
    "kill": {"host_crashed"},
    "stall": {"host_stalled", "host_missing"},
    "sigterm": {"preempted"},
    "lost node": {"host_lost"},
    "outage": {"storage_error"},
}


def run_with(faults, folder, undisturbed, peers_complain=False):
    """A kill at step 15 makes sure of a restart, for other faults to strike in."""
    with ThreadPod(peers_complain=peers_complain) as pod:
        for (name, rank), fault, visit in faults:
            pod.at(name, rank, FAULTS[fault], visit)
        where = {"checkpoint_dir": folder / "saved", "output_dir": folder, "checkpoint_keep": 2}
        result = train(pod, fault="kill:host1:step15", max_without_progress=9, **where)
    assert_same_training(undisturbed, result, pod)
    assert saved_steps(folder / "saved") == [STEPS - 4, STEPS]
    assert unfinished_saves(folder / "saved") == []
    assert (folder / "model/w.npy").exists()
    return pod


def test_the_lists_have_every_point_that_a_run_reaches(tmp_path, undisturbed):
    pod = run_with([], tmp_path, undisturbed)
    assert {(name, rank) for rank, name in pod.visits if pod.visits[rank, name]} == {*PLACES, *TAKING_THE_FOLDER}


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("place", PLACES, ids=str)
def test_each_fault_at_each_point_is_survived_and_named(tmp_path, undisturbed, place, fault):
    pod = run_with([(place, fault, 1)], tmp_path, undisturbed)
    assert not pod.script
    name, rank = place
    if fault == "sigterm" and name in ("export", "evaluate"):
        assert pod.restarts == [("host_crashed", [1])], "A notice after the last step needs no restart."
    elif fault == "outage" and name == "import_compiled":
        assert (pod.restarts, pod.visits[rank, "compile"]) == ([("host_crashed", [1])], 3), "It is compiled again."
    elif fault == "stall" and name in ("write_state", "written"):
        assert ("host_stalled", []) in pod.restarts, "The stacks don't show whose thread is still writing."
    else:
        assert [hosts for cause, hosts in pod.restarts if cause in CAUSES[fault] and hosts == [rank]], pod.restarts


faults = st.lists(
    st.tuples(st.sampled_from(PLACES), st.sampled_from(list(FAULTS)), st.integers(1, 6)), min_size=1, max_size=4
)


@settings(max_examples=100)
@given(faults, st.booleans())
def test_any_few_faults_are_survived(tmp_path_factory, undisturbed, faults, peers_complain):
    run_with(faults, tmp_path_factory.mktemp("run"), undisturbed, peers_complain)


@given(st.sampled_from(PLACES + TAKING_THE_FOLDER), st.sampled_from(["kill", "lost node", "outage"]), st.integers(1, 6))
def test_a_run_that_ends_anywhere_can_be_resumed(tmp_path_factory, undisturbed, place, fault, visit):
    folder = tmp_path_factory.mktemp("saved")
    launch = partial(train, checkpoint_dir=folder, checkpoint_keep=1, resume=True, max_failures=0)
    with ThreadPod() as first:
        first.at(*place, FAULTS[fault], visit)
        try:
            launch(first)
        except (tpu_ray.GangError, InputError):
            assert not first.script
    kept, saving = saved_steps(folder), [event["step"] for event in first.events("saving")]
    # Only the save that was under way may be lost.
    assert max(kept, default=0) >= [0, 0, *saving][-2]
    with ThreadPod() as second:
        result = launch(second)
    assert [event["step"] for event in second.events("restored")] == kept[-1:]
    assert_same_training(undisturbed, result, first, second)
