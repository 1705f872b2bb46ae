"""A mesh over two slices, and a run that goes on while one of them is away."""

import os
import signal
from functools import partial
from itertools import groupby

import pytest

import tpu_ray
from tests.pod.pods import live_placement_groups
from tests.pod.test_train import events_of, quirky
from tpu_ray.deploy.connect import joined


def test_each_slice_holds_a_whole_state(two_v4_16, tmp_path):
    from tests.pod.workloads.warm import WholeInEachSlice

    config = tpu_ray.TrainConfig(steps=2, batch_size=16, mesh={"fsdp": -1}, checkpoint_dir=tmp_path)
    with joined(two_v4_16), tpu_ray.reserve("v4-16", num_slices=2) as gang, events_of(gang) as events:
        tpu_ray.train(gang, partial(WholeInEachSlice, 0.05), config)
    assert events["layout"][0]["axes"] == {"data": 2, "fsdp": 8}
    assert tpu_ray.read_checkpoint(tmp_path)["n"] == 102


# Process indices wrap round, so the hosts of the first slice swap their shards when it is left alone.
@pytest.mark.parametrize(("lost", "source"), [(0, "memory"), (3, "peer")])
def test_two_slices_then_one_then_two_with_the_same_rows_and_losses(user, two_v4_16, lost, source):
    job = ("slice=v4-16", "num_slices=2", f"cluster={two_v4_16}", "pipeline.stages=[train]", "train.sharding=fsdp")
    job += ("train.mesh={fsdp:-1}", "checkpoint.every=15m", "train.compile_cache=false")
    elastic = ("min_slices=1", f"fault=slice_loss:host{lost}:step8", "checkpoint.snapshot_every=3")
    run = user.small_job(
        *job, *elastic, "recovery.backoff_s=0", "train.steps=100000", "runtime.env.QUIRK=tell_rows+slow_host"
    )
    run.wait_for(lambda: len(run.events("resized")) == 2)
    shrunk, grown = run.events("restored")
    run.wait_for_step(grown["step"] + 5)
    run.process.send_signal(signal.SIGINT)
    last = run.finish(130).summary["steps"]
    calm = user.small_job(*job, f"train.steps={last}", "runtime.env.QUIRK=tell_rows").finish()

    expected = {event["step"]: event["metrics"] for event in calm.events("step")}
    assert len({metrics["train/rows"] for metrics in expected.values()}) > last / 2
    for event in run.events("step"):
        assert event["metrics"]["train/rows"] == expected[event["step"]]["train/rows"]
        assert event["metrics"]["train/loss"] == pytest.approx(expected[event["step"]]["train/loss"], abs=1e-4)
    assert (shrunk["step"], shrunk["source"], grown["source"]) == (6, source, "peer")
    assert [step for step, _ in run.losses][6 - last :] == list(range(7, last + 1))
    assert (run.summary["restarts"], run.saved_steps) == (1, [last])
    sizes = user.mlflow().get_metric_history(run.summary["mlflow_run_id"], "train/num_slices")
    assert [size for size, _ in groupby(point.value for point in sorted(sizes, key=lambda own: own.step))] == [2, 1, 2]

    lines = (run.folder / "run.log").read_text().splitlines()
    compilers = {int(line.split()[-1]) for line in lines if "] compiled {" in line}
    assert compilers == {event["pid"] for event in run.events("runtime_started")[:-4]}


def test_a_slice_that_is_left_alone_is_held_alone_and_does_not_look_for_the_other(two_v4_16):
    def slices_named():
        return {name: value for name, value in os.environ.items() if name.startswith("MEGASCALE")}

    # The slice has to stay away for longer than the run lasts.
    config = tpu_ray.TrainConfig(
        steps=4, batch_size=16, snapshot_every=2, fault="slice_loss:host1:step3", backoff_s=999
    )
    with joined(two_v4_16), tpu_ray.reserve("v4-16", num_slices=2, min_slices=1) as gang:
        assert [own["MEGASCALE_NUM_SLICES"] for own in gang.run(slices_named)] == ["2"] * 4
        assert len(live_placement_groups()) == 2
        assert len(tpu_ray.train(gang, quirky(), config).losses) == 4
        assert gang.run(slices_named) == [{}, {}]
        assert len(live_placement_groups()) == 1
