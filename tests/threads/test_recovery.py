"""What follows a failure while a workload trains: a restart, a wait, a move, or the end."""

import errno
import re
import signal
import threading
import urllib.error
from contextlib import nullcontext

import numpy as np
import pytest

from tests.failures import failure_of
from tests.standins.thread_hosts import now
from tests.standins.thread_pod import ThreadPod
from tests.threads.jobs import (
    FAULTS,
    STEPS,
    Linear,
    assert_same_training,
    raising,
    rank,
    saved_steps,
    train,
    unfinished_saves,
)
from tests.waiting import wait_until
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import GangError, InputError
from tpu_ray.training.controller import TrainController


def test_kills_a_stall_and_a_preemption_in_one_run(undisturbed, pod, tmp_path):
    faults = ["kill:host0:step2", "kill:host1:step7", "stall:host0:step14", "preemption:host1:step17"]
    result = train(pod, checkpoint_dir=tmp_path, fault=faults, checkpoint_every=6, max_per_slice=9)
    assert pod.restarts == [("host_crashed", [0]), ("host_crashed", [1]), ("host_stalled", [0]), ("preempted", [1])]
    assert_same_training(undisturbed, result, pod)
    assert (result.restarts, pod.visits[0, "compile"]) == (4, 2), "The step and `evaluate` are each compiled once."

    [warned] = pod.seen.warnings
    assert (warned.cause, warned.hosts) == ("host_stalled", [0])
    assert pod.events("restart")[2]["time"] - pod.events("warning")[0]["time"] == pytest.approx(10, abs=1)
    # A notice loses no step: all hosts save at the one that they stop at.
    assert [step for step, _ in pod.losses if step >= 17] == list(range(17, STEPS + 1))
    assert 17 <= pod.events("restored")[-1]["step"] < STEPS


@pytest.mark.parametrize(
    ("max_failures", "afterwards"),
    [(1, ["restarting", "starting", "loading", "running", "saving", "trained"]), (0, ["stopped"])],
)
def test_the_controller_goes_through_its_documented_states(pod, monkeypatch, max_failures, afterwards):
    states = []
    recorded = property(lambda _: states[-1], lambda _, state: states.append(state))
    monkeypatch.setattr(TrainController, "state", recorded, raising=False)
    with nullcontext() if max_failures else pytest.raises(GangError):
        train(pod, fault="kill:host1:step9", max_failures=max_failures)
    assert states == ["starting", "loading", "running", *afterwards]


def test_without_checkpoints_a_restart_begins_again(undisturbed, pod):
    assert_same_training(undisturbed, train(pod, fault="kill:host1:step9"), pod)
    assert [step for step, _ in pod.losses].count(1) == 2


@pytest.mark.parametrize("free_slices", [0, 1])
def test_a_dead_actor_and_a_failure_during_recovery_and_then_the_slice_is_avoided(
    undisturbed, pod, tmp_path, free_slices
):
    pod.free_slices = free_slices
    pod.at("step", 0, FAULTS["dead actor"], visit=11)
    pod.at("load", 1, FAULTS["kill"], visit=2)
    assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path, max_per_slice=2), pod)
    assert pod.restarts == [("host_crashed", [0]), ("host_crashed", [1])]
    assert ("Moving to another v4-16: this slice keeps failing" in pod.seen.said) == bool(free_slices)
    assert len(pod.slices) == 1 + free_slices


def test_an_outage_is_waited_out_and_a_checkpoint_restores_the_budget(undisturbed, pod, tmp_path):
    class Reading(Linear):
        def batch(self, rows):
            if rank() == 1 and rows.step >= 5 and now() < 20:
                raise OSError(errno.EIO, "Input/output error", "shard-7.bin")
            return super().batch(rows)

    result = train(pod, Reading, checkpoint_dir=tmp_path, max_failures=2, fault="kill:host0:step14")
    assert pod.restarts == [("storage_error", [1]), ("storage_error", [1]), ("host_crashed", [0])]
    waits = [line for line in pod.seen.said if "before the restart" in line]
    assert waits == ["Waiting 5 s before the restart", "Waiting 20 s before the restart"]
    assert_same_training(undisturbed, result, pod)


def test_restarts_that_get_no_further_end_the_run(pod, tmp_path):
    found = failure_of(train, pod, checkpoint_dir=tmp_path, fault=["kill:host1:step6"] * 5)
    assert (found.cause, found.hosts) == ("host_crashed", [1])
    assert "3 restarts got no further" in found.summary


def test_a_403_is_named_at_once(pod):
    def forbid(runtime):
        raise urllib.error.HTTPError("http://127.0.0.1/shard-7.bin", 403, "Forbidden", None, None)

    pod.at("batch", 1, forbid, visit=3)
    found = failure_of(train, pod)
    assert (found.cause, found.hosts, pod.restarts) == ("storage_error", [1], [])
    assert "Access is refused" in found.fix


@pytest.mark.parametrize("place", [("write_state", 1), ("write commit.json", 0)])
def test_a_full_disk_is_named_at_once_and_the_failed_save_is_removed(pod, tmp_path, place):
    pod.at(*place, raising(errno.ENOSPC), visit=3)
    found = failure_of(train, pod, checkpoint_dir=tmp_path)
    assert (found.cause, found.hosts, pod.restarts) == ("storage_error", [place[1]], [])
    assert "is full" in found.fix
    assert (saved_steps(tmp_path), unfinished_saves(tmp_path)) == ([4, 8], [])


def test_however_long_an_outage_lasts_no_checkpoint_is_given_up_for_it(undisturbed, pod, tmp_path):
    for visit in (1, 2, 3):
        pod.at("restore", 1, FAULTS["outage"], visit)
    pod.at("start_save", 0, FAULTS["kill"], visit=3)
    result = train(pod, checkpoint_dir=tmp_path, max_without_progress=9)
    assert pod.restarts == [("host_crashed", [0]), *[("storage_error", [1])] * 3]
    assert ([event["step"] for event in pod.events("restored")], pod.seen.warnings) == ([8], [])
    assert_same_training(undisturbed, result, pod)


def test_an_exception_is_not_retried_and_a_resume_passes_over_damaged_checkpoints(undisturbed, pod, tmp_path):
    pod.at("write_state", 0, FAULTS["stall"], visit=5)
    found = failure_of(train, pod, checkpoint_dir=tmp_path, fault="exception:host1:step22")
    assert (found.cause, found.hosts, pod.restarts) == ("user_error", [1], [])
    *_, whole, short, changed = (tmp_path / f"step-{step:08d}/state/0.npz" for step in saved_steps(tmp_path))
    short.write_bytes(short.read_bytes()[:-1])
    changed.write_bytes(whole.read_bytes())
    with ThreadPod() as second:
        assert_same_training(undisturbed, train(second, checkpoint_dir=tmp_path, resume=True), pod, second)
    assert [event["step"] for event in second.events("restored")] == [8]
    first_warning, second_warning = (warning.summary for warning in second.seen.warnings)
    assert re.search("step 16 is damaged.*do not match the checksums", first_warning)
    assert re.search("step 12 is damaged.*bytes, not", second_warning)


def test_a_resume_is_refused_if_no_checkpoint_is_whole(pod, tmp_path):
    train(pod, checkpoint_dir=tmp_path, steps=4)
    (tmp_path / "step-00000004/state/1.npz").unlink()
    with pytest.raises(InputError, match=r"No checkpoint in .* is whole"):
        train(pod, checkpoint_dir=tmp_path, resume=True)


def test_a_later_launch_takes_the_folder_over_and_the_earlier_one_stops(pod, tmp_path):
    pod.at("start_save", 0, lambda runtime: CheckpointStore(str(tmp_path)).become_writer("another"), visit=2)
    assert "another launch has taken it over" in failure_of(train, pod, checkpoint_dir=tmp_path).summary
    assert saved_steps(tmp_path) == [4]


def press_ctrl_c(runtime):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupt_and_wait(runtime):
    press_ctrl_c(runtime)
    wait_until(lambda: any("Ctrl-C again" in line for line in runtime.pod.seen.said))


def test_ctrl_c_saves_at_the_step_that_the_hosts_stop_at(undisturbed, pod, tmp_path):
    pod.at("step", 1, interrupt_and_wait, visit=6)
    with pytest.raises(KeyboardInterrupt):
        train(pod, checkpoint_dir=tmp_path, checkpoint_every=100)
    assert saved_steps(tmp_path) == [pod.losses[-1][0]] < [STEPS]
    assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path, resume=True), pod)
    assert (len(pod.losses), len(pod.runtimes)) == (STEPS, 2)


def test_ctrl_c_brings_the_weights_of_a_run_without_checkpoints_to_the_driver(pod, tmp_path):
    pod.at("step", 1, interrupt_and_wait, visit=6)
    with pytest.raises(KeyboardInterrupt):
        train(pod, output_dir=tmp_path / "stopped")
    train(pod, steps=pod.losses[-1][0], output_dir=tmp_path / "whole")
    with np.load(tmp_path / "stopped/weights.npz") as weights:
        assert list(weights) == ["params/w"]
        assert (weights["params/w"] == np.load(tmp_path / "whole/model/w.npy")).all()


def test_a_failure_after_ctrl_c_brings_no_restart(pod, tmp_path):
    for action in (interrupt_and_wait, FAULTS["kill"]):
        pod.at("step", 1, action, visit=6)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        train(pod, checkpoint_dir=tmp_path)
    assert pod.restarts == []
    assert "gang.restart()" in interrupt.value.__notes__[0]


def test_a_second_ctrl_c_does_not_wait_for_the_hosts(pod, tmp_path):
    pod.clock.limit = pod.clock.now()
    for action in (interrupt_and_wait, press_ctrl_c, FAULTS["stall"]):
        pod.at("step", 1, action, visit=6)
    with pytest.raises(KeyboardInterrupt):
        train(pod, checkpoint_dir=tmp_path)
    assert all(runtime.dead for runtime in pod.runtimes)
