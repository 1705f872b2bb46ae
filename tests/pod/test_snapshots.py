"""JAX runs that have no folder at all, and recover from the hosts' memory."""

import os
from contextlib import suppress
from functools import partial

import psutil
import pytest

import tpu_ray
from benchmarks.faults import snapshot_files
from tests.pod.test_recovery import Gate
from tests.pod.test_train import events_of, quirky
from tests.waiting import wait_until
from tpu_ray.deploy.connect import joined

config = partial(tpu_ray.TrainConfig, batch_size=32)


@pytest.fixture(scope="module")
def shared_gang(two_v4_16):
    with joined(two_v4_16), tpu_ray.reserve("v4-16") as gang:
        yield gang


def snapshot_sizes(pids):
    """Of the snapshot files that these processes have open, by inode."""
    sizes = {}
    for link in (own for pid in pids for own in snapshot_files(pid)):
        with suppress(OSError):
            sizes[link.stat().st_ino] = link.stat().st_size
    return sizes


def restores(events):
    return [(event["step"], event["source"]) for event in events["restored"]]


def test_by_default_a_kill_goes_back_to_a_snapshot_and_the_memory_is_freed_at_the_end(gang):
    undisturbed = tpu_ray.train(gang, quirky(), config(steps=32, sharding="fsdp"))
    with events_of(gang) as events:
        # These steps take more than four times the least interval.
        killing = config(steps=32, sharding="fsdp", fault="kill:host1:step30")
        result = tpu_ray.train(gang, quirky(quirk="slow_host"), killing)
    assert [source for _, source in restores(events)] == ["memory"]
    assert (result.losses, result.state_digest) == (undisturbed.losses, undisturbed.state_digest)
    assert list(snapshot_sizes(gang.run(os.getpid)).values()) == [0] * 6


def test_a_new_actor_is_filled_from_a_host_with_the_same_shards_and_then_has_its_own(gang):
    layout = partial(config, steps=8, sharding="fsdp", mesh={"data": 2, "fsdp": 4})
    undisturbed = tpu_ray.train(gang, quirky(), layout())
    faults = ["node_loss:host0:step5", "kill:host1:step6"]
    with events_of(gang) as events:
        result = tpu_ray.train(gang, quirky(), layout(snapshot_every=3, fault=faults))
    assert restores(events) == [(3, "peer"), (3, "memory")]
    assert (result.losses, result.state_digest) == (undisturbed.losses, undisturbed.state_digest)


def test_a_driver_that_is_killed_leaves_no_snapshot_in_memory(user, v4_8):
    gate = Gate(user, 6)
    job = ("slice=v4-8", f"cluster={v4_8}", "pipeline.stages=[train]", "checkpoint.snapshot_every=2")
    run = user.small_job(*job, *gate.overrides)
    gate.wait_for(run)
    held = snapshot_sizes([run.runtime_pid(0)])
    assert sum(size > 64 * 32 * 4 for size in held.values()) == 2
    run.process.kill()
    wait_until(lambda: not held.keys() & snapshot_sizes(psutil.pids()).keys())
