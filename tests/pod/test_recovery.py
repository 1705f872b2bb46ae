"""Whatever goes wrong, the losses and the weights are those of an undisturbed run."""

import os
import shutil
import signal

import psutil
import pytest

from tests.pod.pods import evict, is_running
from tests.standins.gcs import fake_gcs
from tests.standins.metadata import fake_metadata
from tests.standins.mlflow_server import OutageProxy
from tests.waiting import wait_until

STEPS = 24
JOB = ("slice=v4-16", f"train.steps={STEPS}", "checkpoint.every=4", "train.sharding=fsdp", "pipeline.stages=[train]")


@pytest.fixture(scope="module")
def undisturbed(new_user, two_v4_16):
    return new_user().small_job(*JOB, f"cluster={two_v4_16}").finish()


def assert_same_training(undisturbed, *runs):
    expected = dict(undisturbed.losses)
    losses = [pair for run in runs for pair in run.losses]
    assert all(loss == expected[step] for step, loss in losses)
    assert {step for step, _ in losses} == set(range(1, STEPS + 1))
    assert runs[-1].summary["state_digest"] == undisturbed.summary["state_digest"]


def assert_one_whole_mlflow_run(client, undisturbed, run):
    run_id = run.summary["mlflow_run_id"]
    assert client.get_run(run_id).info.status == "FINISHED"
    assert (
        sorted((point.step, point.value) for point in client.get_metric_history(run_id, "train/loss"))
        == undisturbed.losses
    )


def restarts(run):
    return [(event["diagnosis"]["cause"], event["diagnosis"]["hosts"]) for event in run.events("restart")]


class Gate:
    """Holds every host before a step until it is opened, so that a test can act at a known point."""

    def __init__(self, user, step):
        self._file = user.folder / f"gate{step}"
        self.overrides = (f"runtime.env.GATE={self._file}", f"runtime.env.GATE_STEP={step}")

    def is_reached(self):
        return self._file.with_suffix(".reached").exists()

    def wait_for(self, run):
        run.wait_for(lambda: self.is_reached() and run.events("step"))

    def open(self):
        self._file.touch()


def test_kills_a_stall_and_a_preemption_in_one_run(undisturbed, user, two_v4_16):
    faults = "fault=[kill:host0:step2,kill:host1:step7,stall:host0:step14,preemption:host1:step19]"
    overrides = ("stall_timeout_s=12", "recovery.max_per_slice=9", "train.compile_cache=false")
    # The hosts pause for an evaluation soon after the notice, and no save is due there.
    overrides += ("runtime.env.EVALUATES=1", "train.eval_every=21", "checkpoint.snapshot_every=off")
    run = user.small_job(*JOB, f"cluster={two_v4_16}", faults, *overrides, "checkpoint.every=6").finish()
    assert restarts(run) == [("host_crashed", [0]), ("host_crashed", [1]), ("host_stalled", [0]), ("preempted", [1])]
    assert_same_training(undisturbed, run)
    assert_one_whole_mlflow_run(user.mlflow(), undisturbed, run)

    [warned] = run.events("warning")
    assert (warned["diagnosis"]["cause"], warned["diagnosis"]["hosts"]) == ("host_stalled", [0])
    assert warned["time"] < run.events("restart")[2]["time"]
    # A notice loses no step: all hosts save at the one that they stop at.
    after_notice = [step for step, _ in run.losses if step >= 19]
    assert after_notice == list(range(19, STEPS + 1))
    assert 19 <= run.events("restored")[-1]["step"] <= 21

    first_runtimes = {event["pid"] for event in run.events("runtime_started")[:2]}
    lines = (run.folder / "run.log").read_text().splitlines()
    assert {int(line.split()[-1]) for line in lines if "] compiled {" in line} == first_runtimes

    stored = user.mlflow().get_run(run.summary["mlflow_run_id"]).data
    assert sum(name.startswith("restart.") for name in stored.tags) == 4
    for use in ("training", "startup", "compiling", "saving", "recovering", "repeated"):
        assert stored.metrics[f"goodput/{use}_s"] > 0


def test_a_dead_actor_and_a_failure_during_recovery_and_then_the_slice_is_avoided(undisturbed, user, two_v4_16):
    gate, marker = Gate(user, 11), user.folder / "die"
    overrides = (*gate.overrides, f"runtime.env.DIE_IF_EXISTS={marker}", "recovery.max_per_slice=2")
    run = user.small_job(*JOB, f"cluster={two_v4_16}", *overrides)
    gate.wait_for(run)
    marker.touch()
    psutil.Process(run.runtime_pid(0)).parent().parent().kill()
    run.wait_for(lambda: run.events("restart"))
    gate.open()
    run.finish()
    assert restarts(run) == [("host_crashed", [0]), ("host_crashed", [1])]
    assert "Moving to another v4-16: this slice keeps failing" in run.stdout
    assert_same_training(undisturbed, run)


def test_an_exception_is_not_retried_and_a_resume_passes_over_damaged_checkpoints(undisturbed, user, two_v4_16):
    first = user.small_job(*JOB, f"cluster={two_v4_16}", "fault=exception:host1:step20", "checkpoint.every=5").finish(1)
    assert (first.summary["diagnosis"]["cause"], first.summary["restarts"]) == ("user_error", 0)
    newest, before, *_ = sorted(first.folder.glob("checkpoints/step-*/commit.json"), reverse=True)
    # Flipped bits leave the size as it was.
    data = max((path for path in newest.parent.rglob("d/*")), key=lambda path: path.stat().st_size)
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 0x10
    data.write_bytes(content)

    refused = user.small_job(*JOB, f"resume={first.folder}", "workload.learning_rate=0.1", "train.seed=3").finish(2)
    assert "workload.learning_rate was 0.05, and is now 0.1" in refused.stderr
    assert "train.seed was 0, and is now 3" in refused.stderr
    fresh = user.small_job(*JOB, f"checkpoint.dir={first.folder}/checkpoints").finish(2)
    assert "holds another run's checkpoints" in fresh.stderr

    second = user.small_job(*JOB[1:], f"cluster={two_v4_16}", f"resume={first.folder}").finish()
    assert f"step {int(newest.parent.name[5:])} is damaged" in second.stderr
    assert second.events("restored")[0]["step"] == int(before.parent.name[5:])
    assert [event["cached"] for event in second.events("compiled")] == [True]
    assert_same_training(undisturbed, first, second)
    assert second.summary["mlflow_run_id"] == first.summary["mlflow_run_id"]
    assert_one_whole_mlflow_run(user.mlflow(), undisturbed, second)


def test_ctrl_c_sigterm_and_kill_each_leave_a_run_that_goes_on_while_mlflow_comes_and_goes(
    undisturbed, user, two_v4_16, server
):
    with OutageProxy(server) as proxy:
        same = (*JOB, f"cluster={two_v4_16}", f"mlflow.tracking_uri={proxy.url}", "checkpoint.dir=saved", "resume=auto")
        runs = []
        for step, number, code in ((6, signal.SIGINT, 130), (13, signal.SIGTERM, 130), (23, signal.SIGKILL, -9)):
            gate = Gate(user, step)
            if number == signal.SIGKILL:
                proxy.mode = "down"
            run = user.small_job(*same, "checkpoint.every=10", "train.check_every=8", *gate.overrides)
            gate.wait_for(run)
            run.process.send_signal(number)
            gate.open()
            runs.append(run.finish(code))
        interrupted, terminated, killed = runs
        wait_until(lambda: not is_running(killed.runtime_pid(0)))
        proxy.mode = "up"
        last = user.small_job(*same[:-2], f"resume={killed.folder}").finish()

        assert (interrupted.summary["status"], interrupted.summary["diagnosis"]) == ("interrupted", None)
        assert terminated.summary["diagnosis"]["cause"] == "preempted"
        for stopped, following in ((interrupted, terminated), (terminated, killed)):
            assert following.events("restored")[0]["step"] == stopped.losses[-1][0] == stopped.summary["steps"]
        assert_same_training(undisturbed, *runs, last)
        assert last.summary["mlflow_run_id"] == interrupted.summary["mlflow_run_id"]
        assert_one_whole_mlflow_run(user.mlflow(server), undisturbed, last)


def test_a_second_ctrl_c_exits_without_waiting_for_the_hosts(user, two_v4_16):
    gate = Gate(user, 6)
    run = user.small_job(*JOB, f"cluster={two_v4_16}", *gate.overrides)
    gate.wait_for(run)
    run.process.send_signal(signal.SIGINT)
    run.wait_for(lambda: "Ctrl-C again" in run.stdout)
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).summary["status"] == "interrupted"
    wait_until(lambda: not any(is_running(run.runtime_pid(rank)) for rank in (0, 1)))


def test_a_lost_node_and_then_a_bucket_alone_carry_a_run_to_a_slice_of_another_size(undisturbed, new_user, v4_8):
    user, elsewhere = new_user(), new_user()
    with fake_gcs() as gcs:
        same = (
            "checkpoint.dir=gs://bucket/my run",
            "resume=auto",
            *(f"runtime.env.{k}={v}" for k, v in gcs.env.items()),
        )
        first = user.small_job(*JOB, *same, "cluster=emulate", "fault=node_loss:host1:step11").finish()
        assert restarts(first) == [("host_lost", [1])]
        assert "Waiting for a v4-16" in first.stdout
        assert_same_training(undisturbed, first)

        # The cluster has gone, and now so do the run folder and the MLflow store.
        shutil.rmtree(first.folder)
        store = f"file://{elsewhere.folder}/store"
        more = ("slice=v4-8", f"cluster={v4_8}", "train.steps=26", f"mlflow.tracking_uri={store}")
        second = elsewhere.small_job(*JOB, *same, *more).finish()
    assert [step for step, _ in second.losses] == [25, 26]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        history = elsewhere.mlflow(store).get_metric_history(second.summary["mlflow_run_id"], "train/loss")
    assert sorted((point.step, point.value) for point in history) == undisturbed.losses + second.losses


def test_rays_drain_and_the_clouds_notice_each_bring_a_save_and_a_move(undisturbed, user):
    import tpu_ray
    from tpu_ray.cluster.survey import survey

    def busy():
        return next(live for live in survey() if live.state == "busy")

    values = {"instance/preempted": "FALSE"}
    with fake_metadata(values) as cloud_a, fake_metadata(values) as cloud_b:
        host_env = {1: cloud_a.env, 3: cloud_b.env}
        with tpu_ray.emulate("v4-16", 2, host_env, dashboard=False) as pod:
            gate = Gate(user, 6)
            # A call has at most one check, so few steps are queued when a notice comes.
            slowly = ("runtime.env.QUIRK=slow_host", "checkpoint.every=100", "train.check_every=1")
            run = user.small_job(*JOB, f"cluster={pod.address}", *gate.overrides, *slowly)
            gate.wait_for(run)
            first = busy()
            index = int(first.name[-1])
            evict(pod, 2 * index)
            (cloud_b, cloud_a)[index].set("instance/preempted", "TRUE")
            gate.open()
            run.wait_for(lambda: len(run.events("restart")) == 2 and "Waiting for a v4-16" in run.stdout)
            pod.replace_host(2 * index)
            run.finish()
    assert restarts(run) == [("preempted", [0]), ("preempted", [1])]
    assert run.losses == undisturbed.losses
    assert_same_training(undisturbed, run)
    assert os.path.isdir(run.summary["checkpoint_dir"])


def test_a_hangup_saves_before_the_driver_exits(user, v4_8):
    gate = Gate(user, 150)
    job = ("slice=v4-8", f"cluster={v4_8}", "train.steps=100000", "checkpoint.every=100000")
    # A suite under nohup ignores SIGHUP, and so would the pipeline.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        run = user.small_job(*JOB, *gate.overrides, *job)
    finally:
        signal.signal(signal.SIGHUP, before)
    run.wait_for(gate.is_reached)
    run.process.send_signal(signal.SIGHUP)
    gate.open()
    summary = run.finish(130).summary
    assert (summary["status"], summary["diagnosis"]["cause"]) == ("interrupted", "preempted")
    assert [step for step, _ in run.losses] == list(range(1, summary["steps"] + 1))
    assert 150 <= summary["steps"] <= 300
    assert (run.folder / f"checkpoints/step-{run.losses[-1][0]:08d}/commit.json").exists()
