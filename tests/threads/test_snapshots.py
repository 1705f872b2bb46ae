"""A restart takes the state from the hosts' memory, if it is whole there, and else from storage."""

import errno
import os
from functools import partial

import numpy as np
import pytest

import tpu_ray
from tests.failures import failure_of
from tests.standins.thread_hosts import here, sleep
from tests.standins.thread_pod import ThreadPod
from tests.threads import jobs
from tests.threads.jobs import FAULTS, STEPS, Linear, assert_same_training, raising, restores, saved_steps
from tests.threads.test_input import Streamed
from tests.threads.test_training import Quirky
from tpu_ray.checkpoint import snapshots as manager
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.messages import HostMemory
from tpu_ray.diagnosis import pace
from tpu_ray.host import snapshots
from tpu_ray.runtime.snapshot_file import SnapshotFile

train = partial(jobs.train, snapshot_every=3)


def bytes_held(pod):
    return sum(file.num_bytes for actor in pod.actors for file in actor.snapshots.files.all)


def flip_a_bit(*generations):
    """In the generations with these indices. The snapshots of steps 3 and 9 are in the first."""

    def action(runtime):
        for index in generations:
            descriptor = runtime.actor.snapshots.files.generations[index].descriptor
            os.pwrite(descriptor, bytes([os.pread(descriptor, 1, 40)[0] ^ 4]), 40)

    return action


@pytest.mark.parametrize("workload", [Linear, Streamed])
@pytest.mark.parametrize("sharding", ["replicated", "fsdp"])
def test_without_any_folder_only_the_steps_since_the_last_snapshot_are_repeated(undisturbed, pod, workload, sharding):
    result = train(pod, workload, sharding=sharding, fault=["kill:host1:step11", "stall:host0:step21"])
    assert restores(pod) == [(9, "memory"), (18, "memory")]
    assert len(pod.losses) == STEPS + 1 + 2
    assert_same_training(undisturbed, result, pod)
    assert bytes_held(pod) == 0


def test_a_notice_loses_no_step_without_any_folder(undisturbed, pod):
    result = train(pod, snapshot_every=100, eval_every=2, fault="preemption:host1:step9")
    assert [source for _, source in restores(pod)] == ["memory"]
    assert (pod.losses, result.state_digest) == (list(enumerate(undisturbed.losses, 1)), undisturbed.state_digest)


def test_a_checkpoint_that_is_newer_than_the_snapshot_is_used(undisturbed, pod, tmp_path):
    pod.at("start_save", 1, FAULTS["kill"], visit=3)
    assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path, snapshot_every=7), pod)
    assert restores(pod) == [(8, "storage")]


def test_a_save_that_is_lost_is_made_again_and_the_history_has_every_step(undisturbed, pod, tmp_path):
    pod.at("start_save", 1, FAULTS["kill"], visit=1)
    pod.at("start_save", 1, FAULTS["kill"], visit=4)
    result = train(pod, checkpoint_dir=tmp_path, checkpoint_every=8, snapshot_every=7, max_per_slice=9)
    assert restores(pod) == [(7, "memory"), (21, "memory")]
    assert_same_training(undisturbed, result, pod)
    history = CheckpointStore(str(tmp_path)).history(STEPS)
    assert [entry["metrics"]["train/loss"] for entry in history] == undisturbed.losses


def test_a_snapshot_that_was_cut_short_is_not_used(undisturbed, pod, monkeypatch):
    seal = SnapshotFile.seal
    monkeypatch.setattr(SnapshotFile, "seal", lambda *args: (jobs.point("seal"), seal(*args)))
    pod.at("seal", 1, FAULTS["kill"], visit=3)
    assert_same_training(undisturbed, train(pod, sharding="fsdp"), pod)
    assert (restores(pod), pod.seen.warnings) == ([(6, "memory")], [])


@pytest.mark.parametrize(
    ("sharding", "damaged", "expected"),
    [("replicated", [0], (9, "peer")), ("fsdp", [0], (6, "memory")), ("fsdp", [0, 1], (5, "storage"))],
)
def test_a_damaged_snapshot_gives_way_to_a_peers_then_the_older_one_then_storage(
    undisturbed, pod, tmp_path, sharding, damaged, expected
):
    pod.at("load", 1, flip_a_bit(*damaged), visit=2)
    # The save of step 5 is sure to be committed once that of step 10 has begun.
    pod.at("start_save", 0, FAULTS["kill"], visit=2)
    result = train(pod, sharding=sharding, checkpoint_dir=tmp_path, checkpoint_every=5)
    assert restores(pod) == [expected]
    found = [warning for warning in pod.seen.warnings if "damaged" in warning.summary]
    assert [(warning.summary.split()[4], warning.hosts) for warning in found] == [("9", [1]), ("6", [1])][
        : len(damaged)
    ]
    assert_same_training(undisturbed, result, pod)


def test_a_peers_copy_is_checked_as_it_arrives(undisturbed):
    with ThreadPod("v4-32") as pod:
        pod.at("step", 0, FAULTS["dead actor"], visit=11)
        # Host 1 is asked first. Its copy is damaged only until host 2 is asked in its place.
        pod.asked["slice-0-1", "lend"] = [lambda actor: flip_a_bit(0)(actor.runtime)]
        pod.asked["slice-0-2", "lend"] = [lambda actor: flip_a_bit(0)(pod.actor(1).runtime)]
        result = train(pod)
    assert (restores(pod), pod.asked, pod.seen.warnings) == ([(9, "peer")], {}, [])
    assert_same_training(undisturbed, result, pod)


class Spoiling(Linear):
    """Its first runtimes add something to the weights in step 9."""

    def __init__(self, by_rank):
        super().__init__()
        self.by_rank = by_rank

    def step(self, state, batch):
        state, metrics = super().step(state, batch)
        if state["opt_state/n"] == 9 and here.runtime.generation == 1:
            state["params/w"] += self.by_rank[jobs.rank()]
        return state, metrics


@pytest.mark.parametrize("by_rank", [(0, 1e-3), (np.nan, np.nan)], ids=["apart", "not finite"])
def test_a_snapshot_of_a_state_that_has_diverged_is_not_used(undisturbed, pod, by_rank):
    result = train(pod, Spoiling, {"by_rank": by_rank}, fault="kill:host0:step10")
    assert_same_training(undisturbed, result, pod)
    assert restores(pod) == [(6, "memory")]
    assert "the snapshot of step 9 is damaged" in pod.seen.warnings[0].summary


def test_no_snapshot_is_kept_among_bad_steps(pod):
    train(pod, Quirky, {"nan_steps": [8, 9]}, max_bad_steps=2, fault="kill:host0:step11")
    assert restores(pod) == [(6, "memory")]


@pytest.mark.parametrize(("sharding", "expected"), [("replicated", [(9, "peer")]), ("fsdp", [])])
def test_a_new_actor_has_nothing_and_so_needs_a_peer_with_the_same_shards(undisturbed, pod, sharding, expected):
    pod.at("step", 0, FAULTS["dead actor"], visit=11)
    assert_same_training(undisturbed, train(pod, sharding=sharding), pod)
    assert restores(pod) == expected
    assert ("The hosts no longer have all of the snapshot of step 9" in pod.seen.said) == (not expected)


def test_a_slice_that_keeps_failing_hands_its_state_to_the_next(undisturbed, pod):
    pod.free_slices = 1
    result = train(pod, Streamed, sharding="fsdp", fault="kill:host0:step11", max_per_slice=1)
    assert (restores(pod), pod.held) == ([(9, "peer")], ["slice-1"])
    assert_same_training(undisturbed, result, pod)


def test_a_host_without_the_ram_goes_without_and_says_so_once(undisturbed, pod, monkeypatch):
    free = [2**30]
    monkeypatch.setattr(snapshots, "host_memory", lambda: HostMemory(0, free[0]))
    # The state has 264 bytes. Three copies on each of the two hosts of this machine take 1,584.
    pod.asked["slice-0-1", "room"] = [lambda actor: free.insert(0, 1583)]
    pod.at("step", 1, lambda runtime: free.append(sum(own.num_bytes for own in runtime.actor.snapshots.files.all)), 20)
    result = train(pod, fault=["kill:host0:step8", "kill:host0:step14"])
    [warning] = pod.seen.warnings
    assert (warning.cause, warning.hosts, free[-1]) == ("host_memory_exhausted", [1], 0)
    assert restores(pod) == [(6, "peer"), (12, "peer")]
    assert_same_training(undisturbed, result, pod)


def test_a_snapshot_that_cannot_be_taken_does_not_cost_the_run(undisturbed, pod):
    pod.at("copy_shards", 1, raising(errno.ENOMEM), visit=2)
    assert_same_training(undisturbed, train(pod), pod)
    assert ([warning.hosts for warning in pod.seen.warnings], pod.restarts) == ([[1]], [])
    assert pod.visits[1, "copy_shards"] == 2


def test_storage_that_stays_down_ends_the_run_although_snapshots_would_let_it_go_on(pod, tmp_path):
    for visit in range(2, 20):
        pod.at("start_save", 1, FAULTS["outage"], visit)
    found = failure_of(train, pod, checkpoint_dir=tmp_path, snapshot_every=1)
    assert (found.cause, saved_steps(tmp_path)) == ("storage_error", [4])
    assert "3 restarts got no further than step 8" in found.summary


def test_a_restore_from_memory_does_not_take_the_hyperparameters_from_init_again(pod, tmp_path):
    train(pod, checkpoint_dir=tmp_path, steps=4)
    changed = {"arguments": {"learning_rate": 0.01}, "resume": True, "resume_allow": "workload.learning_rate"}
    train(pod, checkpoint_dir=tmp_path, checkpoint_every=100, fault="kill:host0:step11", **changed)
    assert restores(pod) == [(4, "storage"), (9, "memory")]
    assert [event["step"] for event in pod.events("settings_changed")] == [4]


def test_snapshots_are_on_by_default(undisturbed, pod, monkeypatch):
    monkeypatch.setattr(manager, "_LEAST_INTERVAL_S", 0)
    monkeypatch.setattr(manager, "_TRAINING_PER_COST", 0)
    config = tpu_ray.TrainConfig(steps=STEPS, batch_size=16, fault="kill:host1:step20")
    assert_same_training(undisturbed, tpu_ray.train(pod.gang, Linear, config), pod)
    assert [source for _, source in restores(pod)] == ["memory"]


class Slow(Linear):
    def step(self, state, batch):
        sleep(4)
        return super().step(state, batch)


def test_checkpoints_by_time(undisturbed, pod, tmp_path):
    # With one step to a call, a save comes at most two steps after its time.
    config = {"checkpoint_every": "0.5m", "checkpoint_keep": 9, "memory_every_s": 0}
    assert_same_training(undisturbed, train(pod, Slow, checkpoint_dir=tmp_path, **config), pod)
    times = [event["time"] for event in [pod.events("layout")[0], *pod.events("saving")]]
    assert all(30 <= gap <= 30 + 3 * 4.4 for gap in np.diff(times)[:-1])
    assert len(saved_steps(tmp_path)) == 3
    assert saved_steps(tmp_path)[-1] == STEPS


def test_slow_saves_bring_one_warning(pod, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "_SAVES_JUDGED_AFTER_S", 0)
    monkeypatch.setattr(pace, "_SAVING_SHARE", 0)
    train(pod, checkpoint_dir=tmp_path)
    [warning] = pod.seen.warnings
    assert "checkpoint_every=15m" in warning.fix
