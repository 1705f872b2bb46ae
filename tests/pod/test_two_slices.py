"""A mesh over two slices."""

from functools import partial

import tpu_ray
from tests.pod.test_train import events_of
from tpu_ray.deploy.connect import joined


def test_each_slice_holds_a_whole_state(two_v4_16, tmp_path):
    from tests.pod.workloads.warm import WholeInEachSlice

    config = tpu_ray.TrainConfig(steps=2, batch_size=16, mesh={"fsdp": -1}, checkpoint_dir=tmp_path)
    with joined(two_v4_16), tpu_ray.reserve("v4-16", num_slices=2) as gang, events_of(gang) as events:
        tpu_ray.train(gang, partial(WholeInEachSlice, 0.05), config)
    assert events["layout"][0]["axes"] == {"data": 2, "fsdp": 8}
    assert tpu_ray.read_checkpoint(tmp_path)["n"] == 102
