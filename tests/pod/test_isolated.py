"""Gangs whose hosts each have a runtime of their own chips only."""

import os
import sys
import time
from importlib.util import find_spec

import numpy as np
import pytest

import tpu_ray
from tests.failures import failure_of
from tpu_ray.deploy.connect import joined
from tpu_ray.runtime.context import sum_of_ranks


@pytest.fixture(scope="module", autouse=True)
def connection(two_v4_16):
    with joined(two_v4_16):
        yield


@pytest.fixture(scope="module")
def shared_gang(connection):
    with tpu_ray.reserve("v4-16", isolated=True) as gang:
        yield gang


def test_each_jax_host_has_its_own_devices_and_runs_its_own_program(gang):
    def stage(size):
        import jax

        jax.distributed.initialize()
        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        rows = jax.device_put(np.ones(size), split)
        return tpu_ray.current_host(), jax.process_count(), len(jax.devices()), int(rows.sum()), rows

    hosts, processes, devices, sums, rows = zip(*gang.run(stage, tpu_ray.per_host([4, 12])), strict=True)
    assert (processes, devices, sums, [len(own) for own in rows]) == ((1, 1), (4, 4), (4, 12), [4, 12])
    assert [(host.rank, host.worker_id, host.process_index, host.num_hosts, host.address) for host in hosts] == [
        (rank, rank, 0, 2, "127.0.0.1") for rank in range(2)
    ]


def test_memory_covers_the_whole_slice(gang):
    size = tpu_ray.per_host([2**10, 2**20])
    held = gang.spawn(lambda size: [sys.modules["jax"].device_put(np.ones(size, np.uint8))], size)
    readings = gang.memory()
    assert [reading.bytes_used for reading in readings] == [2**10, 0, 0, 0, 2**20, 0, 0, 0]
    del held


def test_a_host_that_is_late_is_blamed_and_not_one_that_returned(gang):
    def stage():
        import jax

        # In a gang that is one machine, this would pass for waiting in a collective.
        return tpu_ray.current_host().rank == 1 and jax.block_until_ready(time.sleep(999))

    found = failure_of(gang.run, stage, timeout_s=1)
    assert (found.cause, found.hosts, found.alternatives) == ("host_stalled", [1], [])
    assert "collective" not in found.summary + found.fix


def test_without_a_framework_the_variables_are_set_for_the_users_own():
    with tpu_ray.reserve("v4-16", framework=None, isolated=True, env={"TPU_PROCESS_PORT": "9100"}) as gang:
        names = ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES", "TPU_HOST_BOUNDS")
        found = gang.run(lambda: [os.environ[name] for name in names])
    assert found == [["0", "localhost", "localhost:9100", "1,1,1"]] * 2


@pytest.mark.skipif(not find_spec("torch_xla"), reason="needs the torch extra")
def test_each_torch_host_has_its_own_mesh_and_no_process_group():
    with tpu_ray.reserve("v4-16", framework="torch_xla", isolated=True) as gang:
        assert gang.run(sum_of_ranks) == [4, 8]
        assert gang.run(lambda: sys.modules["torch"].distributed.is_initialized()) == [False] * 2
        assert len(gang.memory()) == 8
