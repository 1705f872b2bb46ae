"""How runtimes end, programs that don't load after a restart, and maintenance that is announced early."""

import signal
from dataclasses import replace

import numpy as np
import pytest

from tests.failures import failure_of
from tests.standins.thread_hosts import ScriptedActor, point, sleep
from tests.standins.thread_pod import ThreadPod
from tests.threads.jobs import FAULTS, STEPS, assert_same_training, restores, train
from tests.waiting import wait_until
from tpu_ray.core.messages import MaintenanceNotice
from tpu_ray.gang.preemption import PreemptionWatch

REASON = "GCE has announced maintenance"


def test_idle_runtimes_exit_by_themselves_and_those_of_a_failed_call_are_killed():
    with ThreadPod() as pod:
        pod.gang.restart()
        pod.at("call", 0, FAULTS["kill"])
        pod.at("call", 1, FAULTS["stall"])
        failure_of(pod.gang.run, point, "call")
        pod.gang.restart()
    assert [runtime.exited_cleanly for runtime in pod.runtimes] == [True, True, False, False, True, True]


def test_a_runtime_that_is_slow_to_exit_is_killed_when_its_time_is_up(monkeypatch):
    def exit_runtime(actor, wait_s):
        if actor.runtime.rank == 1:
            actor.pod.clock.sleep(wait_s)
        return actor.runtime.rank == 0

    monkeypatch.setattr(ScriptedActor, "_exit_runtime", exit_runtime)
    with ThreadPod(exit_s=7) as pod:
        pod.clock.limit = started = pod.clock.now()
    assert pod.clock.now() - started == pytest.approx(7)
    assert "has not exited within 7 s (exit_s) on host 1" in pod.seen.said[-1]
    assert all(runtime.dead for runtime in pod.runtimes)


class JaxRuntimeError(RuntimeError):
    pass


def refuse(runtime):
    raise JaxRuntimeError("INTERNAL: not for this device")


def crash(runtime):
    runtime.kill(signal.SIGSEGV)


@pytest.mark.parametrize(
    ("where", "fault", "restarts"),
    [("import_compiled", refuse, 1), ("import_compiled", crash, 2), ("step", refuse, 2), ("step", crash, 2)],
)
def test_programs_that_fail_on_one_host_after_a_restart_are_compiled_again_on_all(
    undisturbed, pod, tmp_path, where, fault, restarts
):
    pod.at("load", 1, lambda _: pod.at(where, 1, fault), visit=2)
    result = train(pod, checkpoint_dir=tmp_path, fault="kill:host0:step10")
    assert_same_training(undisturbed, result, pod)
    assert result.restarts == restarts
    assert [pod.visits[rank, "compile"] for rank in (0, 1)] == [3, 3], "The step twice, and `evaluate`."
    assert sum("compiled again" in text for text in pod.seen.said) == 1


def test_an_error_that_a_new_compile_does_not_cure_is_reported_as_it_is(pod, tmp_path):
    for visit in (2, 3):
        pod.at("load", 1, lambda _: pod.at("step", 1, refuse), visit=visit)
    found = failure_of(train, pod, checkpoint_dir=tmp_path, fault="kill:host0:step10")
    assert "not for this device" in found.summary
    assert len(pod.restarts) == 2


def test_programs_are_not_loaded_on_a_slice_of_another_topology(undisturbed, pod, tmp_path, monkeypatch):
    provider, new_slice = pod.controller.provider, pod.controller.provider._new_slice
    monkeypatch.setattr(provider, "_new_slice", lambda shape: new_slice(replace(shape, topology=(2, 4, 1))))
    pod.at("step", 1, FAULTS["lost node"], visit=10)
    assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path), pod)
    assert (pod.visits[0, "import_compiled"], pod.visits[0, "compile"]) == (0, 3)


@pytest.fixture
def announce(monkeypatch):
    """Gives an action for a host, which returns once the driver has looked at the notice."""
    looks, look = [], PreemptionWatch._look_at_maintenance
    monkeypatch.setattr("tpu_ray.gang.preemption._POLL_S", 0.001)
    monkeypatch.setattr(PreemptionWatch, "_look_at_maintenance", lambda watch: (look(watch), looks.append(watch)))

    def action(runtime, reason=REASON):
        runtime.send(MaintenanceNotice(reason))
        dispatcher = runtime.pod.controller.dispatcher
        runtime.pod.clock.sleep(1)
        wait_until(lambda: dispatcher.maintenance.get(runtime.rank) == reason)
        before = len(looks)
        wait_until(lambda: len(looks) > before + 1)

    return action


def saves(pod):
    return [event["step"] for event in pod.events("saving")]


def test_a_run_with_nowhere_to_go_saves_and_trains_on_until_its_host_goes(undisturbed, tmp_path, announce):
    with ThreadPod(stall_s=1000) as pod:
        pod.at("step", 1, announce, visit=3)
        for step in range(5, 20):  # Steps that take time leave a save the time to finish.
            pod.at("step", 0, lambda _, step=step: sleep(301 if step == 10 else 1), visit=step)
        pod.at("step", 1, FAULTS["lost node"], visit=20)
        one_step_a_call = {"memory_every_s": 0}
        result = train(pod, checkpoint_dir=tmp_path, checkpoint_every=100, max_failures=0, **one_step_a_call)
    assert_same_training(undisturbed, result, pod)
    first, second, last = saves(pod)
    assert (3 <= first < 10 <= second < 20, last) == (True, STEPS)
    assert (pod.restarts, restores(pod)) == ([("host_lost", [1])], [(second, "storage")])
    [warning] = [found for found in pod.seen.warnings if found.cause == "preempted"]
    assert (warning.summary, warning.hosts) == (f"{REASON}; the run goes on here until then", [1])


def test_a_run_moves_before_maintenance_when_a_slice_is_free_and_loses_no_step(undisturbed, pod, tmp_path, announce):
    def free_a_slice(runtime):
        pod.free_slices = 1
        wait_until(lambda: pod.controller.dispatcher.notices)

    pod.at("step", 1, announce, visit=3)
    pod.at("step", 1, free_a_slice, visit=12)
    result = train(pod, checkpoint_dir=tmp_path, checkpoint_every=100)
    assert (pod.restarts, len(pod.slices)) == ([("preempted", [1])], 2)
    assert [step for step, _ in pod.losses] == list(range(1, STEPS + 1))
    assert restores(pod)[0][0] >= 12
    assert_same_training(undisturbed, result, pod)


def test_a_run_that_may_not_restart_stays_although_a_slice_is_free(undisturbed, pod, tmp_path, announce):
    pod.free_slices = 1
    pod.at("step", 1, announce, visit=3)
    assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path, max_preemptions=0), pod)
    assert not pod.restarts


def test_a_crash_during_the_notice_restarts_in_place(undisturbed, pod, tmp_path, announce):
    pod.at("step", 1, announce, visit=3)
    assert_same_training(undisturbed, train(pod, checkpoint_dir=tmp_path, fault="kill:host0:step12"), pod)
    assert (pod.restarts, len(pod.slices)) == ([("host_crashed", [0])], 1)


def test_maintenance_that_is_called_off_brings_no_more_saves(tmp_path, announce):
    with ThreadPod(stall_s=1000) as pod:
        pod.at("step", 1, announce, visit=3)
        pod.at("step", 1, lambda runtime: announce(runtime, None), visit=10)
        pod.at("step", 0, lambda _: sleep(301), visit=14)
        train(pod, checkpoint_dir=tmp_path, checkpoint_every=100)
    first, last = saves(pod)
    assert (first < 10, last) == (True, STEPS)


def test_without_checkpoints_the_notice_brings_the_weights_to_the_driver(tmp_path, announce):
    kept = []
    with ThreadPod(stock=1) as pod:
        pod.at("step", 1, announce, visit=3)
        pod.at("checksums", 0, lambda _: kept.append(pod.visits[0, "step"]), visit=2)
        pod.at("step", 1, FAULTS["lost node"], visit=20)
        assert failure_of(train, pod, output_dir=tmp_path).cause == "slice_busy"
    with ThreadPod() as again:
        train(again, output_dir=tmp_path / "again", steps=kept[0])
    assert np.array_equal(*(np.load(folder / "weights.npz")["params/w"] for folder in (tmp_path, tmp_path / "again")))
