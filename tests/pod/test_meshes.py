"""The reference transformer in each layout, on four hosts."""

import re
import shutil
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import save_file

import tpu_ray
from pipelines.data.prepare import prepare_corpus
from tests.greedy import tiny_model
from tests.pod.commands import REPOSITORY
from tests.pod.test_train import events_of
from tpu_ray.deploy.connect import joined

STEPS = 5
config = partial(tpu_ray.TrainConfig, steps=STEPS, batch_size=16, eval_batches=0, checkpoint_every=3, resume=True)
MESHES = {
    "replicated": {"data": -1},
    "fsdp": {"fsdp": -1},
    "tensor within hosts": {"fsdp": -1, "tensor": 2},
    "tensor across hosts": {"fsdp": 2, "tensor": 8},
}


@pytest.fixture(scope="module")
def gang(v4_32):
    with joined(v4_32), tpu_ray.reserve("v4-32") as gang:
        yield gang


@pytest.fixture(scope="module")
def train(gang, tmp_path_factory):
    from pipelines.workloads.jax_lm import JaxLm

    model = tiny_model(num_layers=1, seq_len=16, num_heads=8, num_kv_heads=8)
    cache = tmp_path_factory.mktemp("cache")
    workload = partial(JaxLm, model, prepare_corpus(REPOSITORY / "LICENSE", min_tokens=17, cache_dir=cache))

    def train(name, folder, **changes):
        with events_of(gang) as events:
            result = tpu_ray.train(gang, workload, config(mesh=MESHES[name], checkpoint_dir=folder, **changes))
        return result, events

    with pytest.MonkeyPatch.context() as changed:
        changed.setenv("XDG_CACHE_HOME", str(cache))
        yield train


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("saved") for name in MESHES}
    return {name: (folder, *train(name, folder, memory_every_s=0)) for name, folder in folders.items()}


def test_every_layout_gives_the_same_losses_and_memory_follows_it(runs):
    _, replicated, events = runs["replicated"]
    # A later reading may include the copy that a save holds.
    whole = events["memory"][0]["metrics"]["memory/fullest_device_bytes"]
    assert replicated.losses[-1] < replicated.losses[0] - 0.5
    for _, result, events in list(runs.values())[1:]:
        np.testing.assert_allclose(result.losses, replicated.losses, rtol=0, atol=1e-4)
        assert events["memory"][0]["metrics"]["memory/fullest_device_bytes"] < whole / 8
    assert "(None, fsdp, tensor)" in events["layout"][0]["text"]


@pytest.mark.parametrize(
    ("saved_by", "name"),
    [
        *zip(MESHES, [*list(MESHES)[1:], "replicated"], strict=True),
        ("fsdp", "replicated"),
        ("fsdp", "tensor across hosts"),
    ],
)
def test_a_checkpoint_of_one_layout_goes_on_in_another(train, runs, tmp_path, saved_by, name):
    folder, expected, _ = runs[saved_by]
    shutil.copytree(folder, tmp_path / "saved", ignore=shutil.ignore_patterns(f"*{STEPS:08d}*"))
    result, events = train(name, tmp_path / "saved")
    assert [event["step"] for event in events["step"]] == [4, 5]
    np.testing.assert_allclose(result.losses, expected.losses, rtol=0, atol=1e-4)


def test_init_from_starts_at_step_1_with_another_layouts_weights_and_a_new_optimizer(train, runs, tmp_path):
    folder, earlier, _ = runs["fsdp"]
    result, _ = train("tensor across hosts", tmp_path, init_from=folder, steps=1)
    assert result.losses[0] < earlier.losses[0] - 0.5
    before, after = tpu_ray.read_checkpoint(folder), tpu_ray.read_checkpoint(tmp_path)
    assert after["opt_state"]["1"]["0"]["count"] == 1
    # Adam's first update is as large as the rate, which the warm-up starts at a sixth of 0.01.
    assert np.abs(after["params"]["output"] - before["params"]["output"]).max() == pytest.approx(0.01 / 6, rel=0.1)


def test_recovery_is_bit_identical_with_a_tensor_axis_across_hosts(train, runs, tmp_path):
    _, expected, _ = runs["tensor across hosts"]
    result, _ = train("tensor across hosts", tmp_path, fault="kill:host2:step5")
    assert (result.restarts, result.losses, result.state_digest) == (1, expected.losses, expected.state_digest)


def test_four_hosts_load_their_parts_of_a_file_and_weights_in_init_bring_a_warning(gang, tmp_path):
    from tests.pod.workloads.warm import LoadsTwice

    table = np.random.default_rng(0).normal(size=(512, 32)).astype(np.float32)
    save_file({"table": table}, tmp_path / "model.safetensors")
    settings = config(steps=1, mesh=MESHES["fsdp"], checkpoint_dir=tmp_path / "saved")
    with patch.object(gang._controller.observer, "warning") as warning:
        tpu_ray.train(gang, partial(LoadsTwice, tmp_path / "model.safetensors"), settings)
    np.testing.assert_array_equal(tpu_ray.read_checkpoint(tmp_path / "saved")["table"], table)
    assert re.match(r"`init` uses 64.\d+ KiB of ready-made arrays", warning.call_args_list[0].args[0].summary)
