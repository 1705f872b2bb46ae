"""What runs between the steps: evaluations, a profile, and before the first of them a warm start."""

from dataclasses import replace

import numpy as np
import pytest

from tests.standins.thread_hosts import point
from tests.threads.jobs import FAULTS, STEPS, Linear, assert_same_training, raising, rank, train
from tpu_ray.core.errors import InputError


def evaluated(pod, event="evaluated"):
    return [(own["step"], own["metrics"]["eval/loss"]) for own in pod.events(event) if "eval/loss" in own["metrics"]]


def test_evaluations_come_at_0_each_multiple_and_the_end_and_change_no_bit(undisturbed, pod):
    result = train(pod, eval_every=10)
    assert_same_training(undisturbed, result, pod)
    assert evaluated(pod) == [(step, result.evals[step]["loss"]) for step in (0, 10, 20, STEPS)]
    assert (result.evals[STEPS], pod.visits[0, "evaluate"]) == (result.eval, 4 * 4)
    assert result.evals[10] == train(pod, steps=10).eval


@pytest.mark.parametrize("fault", ["kill", "sigterm"])
@pytest.mark.parametrize(
    ("name", "visit"), [("evaluate", 2), ("evaluate", 6), ("step", 8), ("step", 11), ("evaluate", 14)]
)
def test_no_evaluation_is_lost_to_a_failure(undisturbed, pod, tmp_path, fault, name, visit):
    expected = train(pod, eval_every=8)
    pod.at(name, 1, FAULTS[fault], visit)
    assert replace(train(pod, eval_every=8, checkpoint_dir=tmp_path), restarts=0) == expected
    assert train(pod, eval_every=8, checkpoint_dir=tmp_path, resume=True) == expected
    assert sorted(set(evaluated(pod))) == [(step, own["loss"]) for step, own in expected.evals.items()]


def test_a_resume_replays_the_earlier_evaluations_and_repeats_none(pod, tmp_path):
    config = {"eval_every": 8, "checkpoint_dir": tmp_path, "resume": True}
    train(pod, steps=16, **config)
    result = train(pod, **config)
    assert [step for step, _ in evaluated(pod)] == list(result.evals) == [0, 8, 16, STEPS]
    assert evaluated(pod, "step_replayed") == evaluated(pod)[:3]
    assert np.isfinite(result.losses).all()


def test_eval_every_needs_something_to_evaluate(pod, monkeypatch):
    with pytest.raises(InputError, match="eval_every needs eval_batches"):
        train(pod, eval_every=2, eval_batches=0)
    monkeypatch.delattr(Linear, "evaluate")
    with pytest.raises(InputError, match="the workload has no `evaluate`"):
        train(pod, eval_every=2)
    assert pod.visits[0, "compile"] == 0


def traces(folder):
    return {f"{path.parent.name}/{path.name}": path.read_text() for path in folder.glob("profile/plugins/profile/*/*")}


@pytest.mark.parametrize(
    ("start", "fault", "traced"),
    [
        (1, (), [1, 2, 3]),
        (23, (), [23, 24]),
        (10, "kill:host1:step11", [10, 11, 12]),
        (2, "kill:host1:step6", [2, 3, 4]),
    ],
)
def test_every_host_traces_just_the_steps_of_the_window(undisturbed, pod, tmp_path, start, fault, traced):
    result = train(pod, profile_start=start, output_dir=tmp_path, checkpoint_dir=tmp_path / "saved", fault=fault)
    assert_same_training(undisturbed, result, pod)
    name = f"steps_{traced[0]}-{traced[-1]}"
    assert traces(tmp_path) == {f"{name}/host{rank}.xplane.pb": f"{rank}: {traced}" for rank in (0, 1)}
    assert [event["command"] for event in pod.events("profiled")] == [f"xprof --logdir {tmp_path}/profile"]


def test_a_profile_that_cannot_be_taken_costs_only_a_warning(undisturbed, pod, tmp_path):
    config = {"profile_start": 2, "output_dir": tmp_path, "checkpoint_dir": tmp_path / "saved", "resume": True}
    pod.at("trace", 1, raising(28))
    train(pod, steps=8, **config)
    assert_same_training(undisturbed, train(pod, **config), pod)
    assert [found.summary.split(",")[0] for found in pod.seen.warnings] == [
        "there is no profile: the profiler did not start",
        "there is no profile: the run goes on from step 8",
    ]
    assert traces(tmp_path) == {}


@pytest.mark.parametrize(
    ("config", "message"), [({"profile_start": 25}, "after the last step"), ({"profile_start": 2}, "to output_dir")]
)
def test_a_window_that_cannot_be_traced_is_refused(pod, config, message):
    with pytest.raises(InputError, match=message):
        train(pod, **config)


class Warm(Linear):
    def __init__(self, missing_on=None):
        super().__init__()
        self.missing_on = missing_on

    def warm_start(self, state):
        point("warm_start")
        if rank() == self.missing_on:
            raise InputError("/weights does not exist.")
        return state | {"params/w": np.eye(8, 4) / 2}


@pytest.mark.parametrize(("killed_at", "warm_starts"), [(3, 2), (12, 1)])
def test_warm_start_runs_whenever_there_is_no_checkpoint_and_only_then(
    undisturbed, pod, tmp_path, killed_at, warm_starts
):
    expected = train(pod, Warm)
    assert expected.losses[0] < undisturbed.losses[0] / 10
    result = train(pod, Warm, checkpoint_dir=tmp_path, fault=f"kill:host1:step{killed_at}")
    assert replace(result, restarts=0) == train(pod, Warm, checkpoint_dir=tmp_path, resume=True) == expected
    assert pod.visits[1, "warm_start"] == 1 + warm_starts


def test_weights_that_one_host_cannot_find_are_bad_input_that_names_it(pod):
    with pytest.raises(InputError, match=r"^On host 1: /weights does not exist.$"):
        train(pod, Warm, {"missing_on": 1})
    assert pod.restarts == []


def test_a_bad_init_from_is_refused_before_the_compile(pod, tmp_path):
    with pytest.raises(InputError, match="init_from: There is no checkpoint in"):
        train(pod, init_from=tmp_path)
    assert pod.visits[0, "compile"] == 0
