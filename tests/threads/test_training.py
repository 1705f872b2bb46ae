"""`tpu_ray.train`: its schedule, its checks of the hosts and of the numbers, and what it refuses."""

import math
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import tpu_ray
from tests.failures import failure_of
from tests.standins import numpy_framework
from tests.standins.numpy_framework import DEVICE_BYTES
from tests.standins.thread_hosts import sleep
from tests.standins.thread_pod import ThreadPod
from tests.threads.jobs import STEPS, Linear, assert_same_training, rank, saved_steps, train
from tests.unit.test_rates import slices
from tpu_ray.core.errors import InputError
from tpu_ray.runtime.context import this_runtime
from tpu_ray.training import steps
from tpu_ray.training.rates import step_rates


def test_the_losses_are_those_of_a_plain_loop_on_any_number_of_hosts(undisturbed):
    workload = Linear()
    state, losses = workload.init(0), []
    for step in range(1, STEPS + 1):
        state, metrics = workload.step(state, workload.batch(tpu_ray.Rows(0, step, "train", 16, tuple(range(16)))))
        losses.append(metrics["loss"])
    assert undisturbed.losses == losses
    assert undisturbed.eval["loss"] < losses[0] / 2
    with ThreadPod("v4-32") as pod:
        assert_same_training(undisturbed, train(pod), pod)


def test_saves_and_checks_come_when_they_are_due_and_at_the_end(pod, tmp_path):
    checked = []
    for visit in range(1, 20):
        pod.at("checksums", 0, lambda runtime: checked.append(runtime.pod.visits[0, "step"]), visit)
    train(pod, checkpoint_dir=tmp_path, checkpoint_every=10, check_every=7, checkpoint_keep=9)
    assert saved_steps(tmp_path) == [10, 20, STEPS]
    assert checked == [0, 7, 10, 14, 20, 21, STEPS]


def test_a_finished_run_goes_on_to_more_steps_on_a_slice_of_another_size(undisturbed, pod, tmp_path):
    train(pod, checkpoint_dir=tmp_path, steps=10)
    with ThreadPod("v4-32") as larger:
        assert_same_training(undisturbed, train(larger, checkpoint_dir=tmp_path, resume=True), pod, larger)
        assert larger.losses[0][0] == 11
        assert train(larger, checkpoint_dir=tmp_path, resume=True) == undisturbed
        assert larger.visits[0, "step"] == STEPS - 10


def test_a_folder_is_only_continued_on_request_and_with_the_same_settings(pod, tmp_path):
    train(pod, arguments={"learning_rate": 0.05}, checkpoint_dir=tmp_path, steps=4)
    with pytest.raises(InputError, match=r"holds another run's checkpoints.*resume=True"):
        train(pod, checkpoint_dir=tmp_path)
    with pytest.raises(InputError) as refusal:
        train(pod, arguments={"learning_rate": 0.1}, checkpoint_dir=tmp_path, resume=True, seed=3)
    assert "workload.learning_rate was 0.05, and is now 0.1" in str(refusal.value)
    assert "seed was 0, and is now 3" in str(refusal.value)
    assert saved_steps(tmp_path) == [4]


class Quirky(Linear):
    def __init__(self, quirk="", nan_steps=()):
        super().__init__(0.1 if quirk == "other_rate" and rank() == 1 else 0.05)
        self.quirk, self.nan_steps = quirk, nan_steps

    def init(self, seed):
        huge = {"huge": np.zeros(DEVICE_BYTES, np.int16)} if self.quirk == "huge" else {}
        return super().init(seed) | huge | {"best": np.array(np.inf)}

    def batch(self, rows):
        batch = super().batch(rows)
        if self.quirk == "slow_host" and rank() == 1:
            time.sleep(0.15)
        if self.quirk == "leak" and rank() == 0:
            this_runtime().framework.bytes_used += DEVICE_BYTES // 30
        own_shape = self.quirk == "own_shape" and rank() == 1 and rows.step == 5
        if own_shape or (self.quirk == "buckets" and rows.step % 3 == 0):
            return batch[:, :3]
        return batch * np.nan if rows.step in self.nan_steps else batch

    def step(self, state, batch):
        state, metrics = super().step(state, batch)
        if self.quirk == "own_update" and rank() == 1:
            state["opt_state/n"] += 1
        if self.quirk == "nan_update" and state["opt_state/n"] == 6:
            state["params/w"][-1, -1] = np.nan
        return state, {"loss": metrics["loss"] + (self.quirk == "own_loss" and rank() == 1)}


@pytest.mark.parametrize(
    ("quirk", "cause", "evidence"),
    [
        ("other_rate", "program_mismatch", "+learning_rate = 0.1"),
        ("own_shape", "program_mismatch", "host 1: float64[4, 3, 8]\nthe rest: float64[4, 4, 8]"),
        ("own_loss", "hosts_independent", "host 1: loss"),
        ("own_update", "hosts_independent", "opt_state/n"),
    ],
)
def test_a_host_that_differs_is_named_and_nothing_of_it_is_saved(tmp_path, quirk, cause, evidence):
    with ThreadPod("v4-32") as pod:
        found = failure_of(train, pod, Quirky, {"quirk": quirk}, checkpoint_dir=tmp_path, checkpoint_every=6)
    assert (found.cause, found.hosts, pod.restarts, saved_steps(tmp_path)) == (cause, [1], [], [])
    assert evidence in found.evidence


def test_a_long_check_of_the_state_is_not_a_slow_step(undisturbed, tmp_path):
    with ThreadPod(slow_phase_s=120) as pod:
        # Before step 1, and at a save. Each takes longer than a step may there.
        for visit in (1, 3):
            pod.at("checksums", 1, lambda runtime: sleep(50), visit)
        assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path), pod)
    assert (pod.restarts, pod.seen.warnings) == ([], [])
    assert pod.clock.now() >= 100


def test_shapes_may_change_on_all_hosts_together(pod):
    train(pod, Quirky, {"quirk": "buckets"}, eval_batches=0)
    assert [step for step, _ in pod.losses] == list(range(1, STEPS + 1))
    assert len(pod.events("compiled")) == 2


@pytest.mark.parametrize(
    ("quirk", "expected"),
    [
        ("slow_host", {"steadily slower than others": [1]}),
        ("leak", {"memory grows steadily": [0], "memory is out of balance": [0]}),
    ],
)
def test_a_slow_or_leaking_host_only_brings_warnings(pod, quirk, expected):
    prefetch = 0 if quirk == "leak" else 32  # It leaks in `batch`, and has to keep pace with the steps.
    assert len(train(pod, Quirky, {"quirk": quirk}, memory_every_s=0, prefetch=prefetch).losses) == STEPS
    assert {found.summary.partition(":")[0]: found.hosts for found in pod.seen.warnings} == expected


def test_a_step_too_large_for_the_device_is_refused_before_anything_is_allocated(pod):
    assert failure_of(train, pod, Quirky, {"quirk": "huge"}).cause == "hbm_exhausted"
    assert pod.visits[0, "initialize"] == 0


def test_bad_steps_may_be_skipped_up_to_a_limit_and_no_save_falls_among_them(pod, tmp_path):
    config = {"checkpoint_dir": tmp_path, "checkpoint_every": 5, "max_bad_steps": 2}
    found = failure_of(train, pod, Quirky, {"nan_steps": [5, 6, 10, 11, 12]}, **config)
    assert found.summary == "the loss is nan at step 12, and has not been finite since step 10"
    assert [(warning.cause, warning.severity) for warning in pod.seen.warnings] == [("diverged", "warning")]
    assert saved_steps(tmp_path) == [7]


@pytest.mark.parametrize(("quirk", "cause"), [("own_update", "hosts_independent"), ("nan_update", "diverged")])
def test_a_check_between_the_steps_of_a_call_stops_the_run_at_its_step(pod, quirk, cause):
    found = failure_of(train, pod, Quirky, {"quirk": quirk}, check_every=6)
    assert (found.cause, pod.losses[-1][0]) == (cause, 6)


def test_a_host_with_other_shapes_is_named_when_the_others_have_run_ahead(pod, monkeypatch):
    # As on a TPU, a dispatch waits for no other host.
    monkeypatch.setattr(numpy_framework.Engine, "dispatch", lambda *_: lambda: {"loss": 1.0})
    monkeypatch.setattr(steps, "_AHEAD_S", 100)
    found = failure_of(train, pod, Quirky, {"quirk": "own_shape"})
    assert (found.cause, found.hosts) == ("program_mismatch", [1])


def test_a_check_that_falls_among_bad_steps_is_made_up_for(pod):
    # Calls of one step each.
    config = {"check_every": 10, "max_bad_steps": 1, "memory_every_s": 1e-9}
    found = failure_of(train, pod, Quirky, {"quirk": "own_update", "nan_steps": [10]}, **config)
    assert found.cause == "hosts_independent"
    assert 10 < pod.losses[-1][0] < 20


def test_the_devices_have_several_short_steps_to_work_on_but_the_first_is_reported_alone(pod, monkeypatch):
    dispatch, in_flight, most = numpy_framework.Engine.dispatch, Counter(), []

    def counted(engine, kind, batch):
        wait = dispatch(engine, kind, batch)
        in_flight[rank()] += 1
        if rank() == 0:
            most.append(in_flight[0])
        return lambda: in_flight.subtract([rank()]) or wait()

    monkeypatch.setattr(numpy_framework.Engine, "dispatch", counted)
    monkeypatch.setattr(steps, "_AHEAD_S", 100)
    train(pod)
    assert (most[:2], max(most)) == ([1, 1], 5)


class Counting(Linear):
    def step(self, state, batch):
        state, metrics = super().step(state, batch)
        return state, metrics | {"tokens": 64, "model_flops": 1e9}


@pytest.mark.parametrize(("short_s", "window"), [(1e-9, 1), (100, 20)])
def test_a_run_on_chips_logs_mfu_from_its_step_time_or_the_mean_of_short_steps(pod, monkeypatch, short_s, window):
    monkeypatch.setattr(steps, "_AHEAD_S", short_s)
    monkeypatch.setattr(steps, "step_rates", lambda *args: step_rates(*args[:2], slices("v4-16", 1, {})))
    train(pod, Counting)
    logged = [event["metrics"] for event in pod.events("step")]
    seconds = np.mean([own["train/step_time_s"] for own in logged[-window:]])
    assert logged[-1]["train/tokens_per_s_per_chip"] == pytest.approx(64 / seconds / 8)
    assert logged[-1]["train/mfu"] == pytest.approx(1e9 / seconds / (8 * 275e12))


def test_a_last_update_that_is_not_finite_is_found_although_no_loss_shows_it(pod, tmp_path):
    config = {"checkpoint_dir": tmp_path / "saved", "output_dir": tmp_path, "checkpoint_every": 5, "steps": 6}
    found = failure_of(train, pod, Quirky, {"quirk": "nan_update"}, **config)
    assert all(math.isfinite(loss) for _, loss in pod.losses)
    # The state's `best` is infinite from the start.
    assert (found.cause, found.evidence) == ("diverged", "params/w")
    assert saved_steps(tmp_path / "saved") == [5]
    assert not (tmp_path / "model").exists()


def test_a_diverged_run_goes_on_with_a_lower_rate_from_a_state_that_can_bear_it(pod, tmp_path):
    config = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "steps": 40}
    assert failure_of(train, pod, arguments={"learning_rate": 1e9}, **config).cause == "diverged"
    bad_step = pod.losses[-1][0]
    assert saved_steps(tmp_path) == [bad_step - 3, bad_step - 2, bad_step - 1]
    allowed = {"resume": True, "resume_allow": ["workload.learning_rate"]}
    result = train(pod, arguments={"learning_rate": 0.5}, **config, **allowed)
    assert [event["step"] for event in pod.events("restored")] == [bad_step - 1, bad_step - 2]
    assert all(map(math.isfinite, result.losses))
    assert result.losses[-1] < result.losses[bad_step]


def test_a_checkpoint_that_is_not_finite_is_passed_over(pod, tmp_path):
    config = {"checkpoint_dir": tmp_path, "checkpoint_every": 3, "resume": True}
    checked = pod.controller.spec
    pod.controller.spec = replace(checked, skip_checks=[*checked.skip_checks, "finite"])
    train(pod, Quirky, {"quirk": "nan_update"}, steps=6, **config)
    pod.controller.spec = checked
    failure_of(train, pod, Quirky, {"quirk": "nan_update"}, steps=7, **config)
    assert [event["step"] for event in pod.events("restored")] == [3]
    assert "params/w has NaN or infinity" in pod.seen.warnings[0].summary


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"batch_size": 12}, "does not divide among the 8 devices of v4-16. Use 8 or 16."),
        ({"sharding": "zero"}, "sharding must be one of replicated, fsdp"),
        ({"resume": True}, "resume=True continues from checkpoint_dir"),
        ({"resume": "auto"}, "resume must be True or False"),
        ({"checkpoint_dir": "s3://bucket"}, "Give a local folder, or gs://"),
        ({"output_dir": "gs://bucket"}, "output_dir is a folder on the driver"),
        ({"fault": "kill:host2:step1"}, "would never strike"),
    ],
)
def test_a_bad_setting_is_refused_before_any_host_does_anything(pod, config, message):
    with pytest.raises(InputError, match=message):
        train(pod, **config)
    assert pod.visits[0, "load"] == 0


def test_an_instance_is_refused_and_an_earlier_model_is_not_overwritten(pod, tmp_path):
    with pytest.raises(TypeError, match="Pass its class"):
        tpu_ray.train(pod.gang, Linear(), tpu_ray.TrainConfig(steps=1, batch_size=8))
    train(pod, steps=1, output_dir=tmp_path)
    with pytest.raises(InputError, match="would be overwritten"):
        train(pod, steps=1, output_dir=tmp_path)
