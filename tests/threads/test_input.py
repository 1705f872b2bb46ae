"""Batches: loaded ahead, from iterators with a state, and the same when a step is run again."""

import sqlite3
import time
from collections import Counter

import numpy as np
import pytest

from tests.failures import failure_of
from tests.standins import chips, numpy_framework
from tests.standins.thread_hosts import here, point
from tests.standins.thread_pod import ThreadPod
from tests.threads.jobs import FAULTS, STEPS, Linear, assert_same_training, rank, saved_steps, train
from tpu_ray.core.errors import InputError
from tpu_ray.training import loader

SHARED_ROWS = {"data": 2, "tensor": 8}


class Stream:
    """As Grain's are, but it hands out its own state and its own buffer, and goes on to change both."""

    def __init__(self, rows, length, padding):
        self.rows, self.length, self.buffer = rows, length, np.empty((len(rows), 4, 8))
        self.state = {"next": 1, "padding": bytes(padding)}

    def __next__(self):
        point("batch")
        if self.state["next"] > self.length:
            raise StopIteration
        whole = np.random.default_rng((self.rows.seed, self.state["next"], 0)).normal(size=(self.rows.batch_size, 4, 8))
        self.buffer[:] = np.split(whole, self.rows.shard_count)[self.rows.shard_index]
        self.state["next"] += 1
        return self.buffer

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


class Streamed(Linear):
    def __init__(self, length=STEPS, padding=0):
        super().__init__()
        self.length, self.padding = length, padding

    def batch_iterator(self, rows):
        assert rows.step == 1
        return Stream(rows, self.length, self.padding)


class Counting(Linear):
    """Its position is in no checkpoint."""

    __slots__ = ["_counts"]  # The stand-in would take an ordinary attribute for a part of the program.

    def __init__(self, on=(0, 1)):
        super().__init__()
        self._counts = Counter() if rank() in on else None

    def batch(self, rows):
        if self._counts is None:
            return super().batch(rows)
        self._counts[rows.split] += 1
        return super().batch(type(rows)(**vars(rows) | {"step": self._counts[rows.split]}))


def mismatches(pod):
    return [(found.summary.split()[1], found.hosts) for found in pod.seen.warnings if found.cause == "data_mismatch"]


@pytest.mark.parametrize(("prefetch", "max_bytes", "ahead"), [(5, 2**20, 5), (32, 3 * 2048, 3), (0, 2**20, 0)])
def test_a_bounded_number_of_batches_is_loaded_while_a_step_runs(
    undisturbed, pod, monkeypatch, prefetch, max_bytes, ahead
):
    def wait_for_the_loader(runtime):
        runtime.wait(lambda: len(runtime.waits) == 1, "a long step")
        loaded.append(pod.visits[0, "batch"])

    loaded = []
    monkeypatch.setattr(loader, "MAX_QUEUED_BYTES", max_bytes)
    for step in (10, STEPS):
        pod.at("step", 0, wait_for_the_loader, step)
    assert_same_training(undisturbed, train(pod, prefetch=prefetch), pod)
    assert loaded == [10 + ahead, STEPS]


def test_a_loader_that_stops_for_as_long_as_several_steps_holds_none_of_them_up(undisturbed, pod):
    # The load of batch 12 ends only once step 11 has begun, and step 3 waits until it is under way.
    pod.at("step", 1, lambda runtime: runtime.wait(lambda: pod.visits[1, "batch"] == 12, "a step"), 3)
    pod.at("batch", 1, lambda runtime: runtime.wait(lambda: pod.visits[1, "step"] == 11, "a slow read"), 12)
    assert_same_training(undisturbed, train(pod), pod)
    assert pod.restarts == []


class Slow(Linear):
    def __init__(self, on):
        super().__init__()
        self.on = on

    def batch(self, rows):
        time.sleep(0.05 * (rank() in self.on and rows.split == "train"))
        return super().batch(rows)


@pytest.mark.parametrize(("on", "warning"), [([1], "steadily slower than others"), ([0, 1], "the input is too slow")])
def test_the_wait_for_input_is_logged_with_its_host(pod, on, warning):
    train(pod, Slow, {"on": on})
    steps = [event["metrics"] for event in pod.events("step")]
    longest = max(steps, key=lambda step: step["train/input_wait_s"])
    assert longest["train/input_wait_s"] > 0.01
    assert longest["train/input_wait_host"] in on
    assert [(found.summary.partition(":")[0], found.hosts) for found in pod.seen.warnings] == [(warning, on)]


def test_a_loaders_error_comes_at_its_own_step_and_not_when_it_is_loaded(pod, tmp_path):
    pod.at("batch", 1, lambda runtime: 1 / 0, 11)
    found = failure_of(train, pod, checkpoint_dir=tmp_path)
    assert (found.cause, found.hosts, saved_steps(tmp_path)[0]) == ("user_error", [1], 4)
    assert pod.visits[1, "step"] == 10


class FromSqlite(Linear):
    def __init__(self):
        super().__init__()
        here.runtime.database = sqlite3.connect(":memory:")

    def batch(self, rows):
        here.runtime.database.execute("select 1")
        return super().batch(rows)


def test_a_loader_that_is_tied_to_its_thread_still_works_and_is_told_so(undisturbed, pod):
    assert_same_training(undisturbed, train(pod, FromSqlite), pod)
    assert all("works only on the main thread" in found.summary for found in pod.seen.warnings)
    assert pod.seen.warnings


@pytest.mark.parametrize("fault", ["kill", "sigterm", "lost node"])
@pytest.mark.parametrize(("name", "visit"), [("step", 3), ("step", 11), ("batch", 14), ("write_state", 3)])
def test_an_iterator_recovers_from_the_last_batch_that_was_used(undisturbed, pod, tmp_path, fault, name, visit):
    pod.at(name, 1, FAULTS[fault], visit)
    assert_same_training(undisturbed, train(pod, Streamed, checkpoint_dir=tmp_path, prefetch=6), pod)
    assert (len(pod.restarts), mismatches(pod)) == (1, [])


def test_an_iterator_resumes_on_the_same_hosts_and_rows_and_on_no_others(undisturbed, tmp_path):
    resuming = {"checkpoint_dir": tmp_path, "resume": True}
    with ThreadPod("v4-32") as pod:
        train(pod, Streamed, steps=10, mesh=SHARED_ROWS, **resuming)
    with ThreadPod() as smaller, pytest.raises(InputError, match=r"on each of 4 host\(s\).*can't be dealt out to 2"):
        train(smaller, Streamed, **resuming)
    with ThreadPod("v4-32") as again:
        with pytest.raises(InputError, match=r"than the hosts have now \(2 shard\(s\) of 8 rows, against 4 of 4\)"):
            train(again, Streamed, **resuming)
        assert smaller.visits[0, "compile"] == again.visits[0, "compile"] == 0
        assert_same_training(undisturbed, train(again, Streamed, mesh=SHARED_ROWS, **resuming), pod, again)


@pytest.mark.slow
@pytest.mark.parametrize("slices", [("v4-32", "v6e-16"), ("v6e-16", "v4-32")])
def test_an_iterators_state_follows_its_shard_to_a_slice_whose_hosts_have_other_rows(tmp_path, monkeypatch, slices):
    def wired_as_a_tpu(framework, workload, *, seed, batch_size, layout):
        engine = numpy_framework.Engine(framework, workload, seed, batch_size, layout)
        mesh = chips.arranged(layout, chips.devices_of(framework.config.shape))
        # Process indices are not ranks.
        engine.rows = chips.rows_by_host(layout, mesh, batch_size)[framework.config.process_id]
        return engine

    def set_state(stream, state):
        restored.append((stream.rows.shard_index, state["shard"], state["next"]))
        moved.append(state["rows"] != stream.rows.indices)
        stream.state = state

    restored, moved = [], []
    monkeypatch.setattr(numpy_framework.NumPy, "engine", wired_as_a_tpu)
    monkeypatch.setattr(Stream, "get_state", lambda s: s.state | {"shard": s.rows.shard_index, "rows": s.rows.indices})
    monkeypatch.setattr(Stream, "set_state", set_state)
    for name, steps in zip(slices, (4, 6), strict=True):
        with ThreadPod(name) as pod:
            train(pod, Streamed, steps=steps, checkpoint_dir=tmp_path, resume=True)
    assert sorted(restored) == [(shard, shard, 5) for shard in range(4)]
    assert (moved, mismatches(pod), [step for step, _ in pod.losses]) == ([True] * 4, [], [5, 6])


def test_a_checkpoint_without_an_iterators_state_is_not_continued_by_one(pod, tmp_path):
    train(pod, steps=4, checkpoint_dir=tmp_path)
    with pytest.raises(InputError, match=r"has no state for batch_iterator.*use init_from"):
        train(pod, Streamed, checkpoint_dir=tmp_path, resume=True, resume_allow="workload")


def test_an_iterator_that_cannot_be_saved_is_refused_and_one_that_ends_says_so(pod):
    class Generating(Linear):
        def batch_iterator(self, rows):
            yield self.batch(rows)

    with pytest.raises(InputError, match="gave a generator, which has no get_state or set_state"):
        train(pod, Generating)
    with pytest.raises(InputError, match=r"takes 4.00 MiB, and the limit is"):
        train(pod, Streamed, {"padding": loader.MAX_POSITION_BYTES})
    assert failure_of(train, pod, Streamed, {"length": 9}).summary == "batch_iterator has ended after 9 of the 24 steps"


@pytest.mark.parametrize("killed_at", [9, 11])
def test_a_loader_that_keeps_its_own_position_is_found_out_at_a_restart(pod, tmp_path, killed_at):
    train(pod, Counting, {"on": [1]}, checkpoint_dir=tmp_path, fault=f"kill:host0:step{killed_at}")
    assert mismatches(pod) == [(str(pod.events("restored")[0]["step"]), [1])]


def test_it_is_found_out_by_a_resume_too_and_without_a_restart_it_gives_the_same_as_ever(undisturbed, pod, tmp_path):
    assert_same_training(undisturbed, train(pod, Counting, checkpoint_dir=tmp_path), pod)
    assert mismatches(pod) == []
    train(pod, Counting, checkpoint_dir=tmp_path, steps=STEPS + 1, resume=True)
    assert mismatches(pod) == [(str(STEPS), [0, 1])]


def test_an_iterator_whose_state_leaves_something_out_is_found_when_a_step_is_repeated(pod, tmp_path, monkeypatch):
    monkeypatch.setattr(Stream, "set_state", lambda stream, state: None)
    pod.at("checksums", 0, FAULTS["kill"], 4)
    train(pod, Streamed, checkpoint_dir=tmp_path)
    assert mismatches(pod) == [(str(pod.events("restored")[0]["step"] + 1), [0, 1])]


def test_hosts_that_share_rows_must_load_the_same_data(undisturbed):
    class ByRank(Linear):
        def batch(self, rows):
            return super().batch(rows) + (rank() == 3)

    with ThreadPod("v4-32") as pod:
        assert_same_training(undisturbed, train(pod, mesh=SHARED_ROWS), pod)
        found = failure_of(train, pod, ByRank, mesh=SHARED_ROWS)
    assert (found.cause, found.hosts) == ("data_mismatch", [2, 3])
    assert "share the rows 8-15 of step 1" in found.summary
