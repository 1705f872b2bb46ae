"""A torch_xla gang on a v4-16, whose runtimes use a Python that has neither Ray nor JAX."""

import os
import signal
import sys
import threading
from functools import partial
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

import tpu_ray
from tests.standins.pythons import python_with_only
from tpu_ray.deploy.connect import joined
from tpu_ray.gang.device_checks import measure, prove_collective
from tpu_ray.slices.shape import resolve_slice

MIB = 2**20


@pytest.fixture(scope="module")
def shared_gang(two_v4_16, tmp_path_factory):
    python = python_with_only(tmp_path_factory.mktemp("env"), "torch", "torch_xla")
    with (
        joined(two_v4_16),
        tpu_ray.reserve("v4-16", framework="torch_xla", python=python, timeouts={"stall_s": 3}) as gang,
    ):
        yield gang


def make_steps(at_step_4_of_host_1):
    def steps():
        import torch
        import torch.distributed as dist

        for step in range(1, 7):
            if (tpu_ray.current_host().rank, step) == (1, 4):
                at_step_4_of_host_1()
            total = torch.ones(())
            dist.all_reduce(total)
            tpu_ray.report(step, total=total)
        return total.item()

    return steps


def test_each_host_runs_spmd_in_the_python_that_was_asked_for(gang):
    def look():
        import torch.distributed as dist
        import torch_xla.runtime as xr

        host = tpu_ray.current_host()
        others = [name for name in ("ray", "jax") if find_spec(name)]
        return xr.is_spmd(), xr.addressable_runtime_device_count(), dist.get_rank(), host.process_index, others

    assert gang.run(look) == [(True, 4, 1, 1, []), (True, 4, 0, 0, [])]
    assert sys.prefix not in gang.run(lambda: sys.prefix)


def test_a_sum_reaches_every_device(gang):
    assert prove_collective(gang._controller).endswith("8 emulated devices; a sum over all of them is 12")


def test_hosts_share_the_batch_and_agree_on_the_mean(gang):
    def mean_of_own_rows():
        from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
        from tpu_ray.frameworks.torch_xla.training_mesh import TrainingMesh
        from tpu_ray.slices.layout import Layout

        slice_mesh = SliceMesh(emulated=True)
        mesh = TrainingMesh(slice_mesh, Layout.of(None, False, slice_mesh.num_devices))
        rows = mesh.rows(16)
        mean = mesh.shard_batch(np.array(rows, np.float32)).mean()
        slice_mesh.average([mean])
        return rows, mean.item(), slice_mesh.spans_slice

    assert gang.run(mean_of_own_rows) == [(tuple(range(8, 16)), 7.5, False), (tuple(range(8)), 7.5, False)]


def test_tensors_reach_the_driver_as_numpy(gang):
    def tensors():
        import torch

        weight = torch.nn.Parameter(torch.tensor([1.5, -2.0]).to("xla"))
        return weight * 2, weight.bfloat16(), torch.arange(3), weight.device

    doubled, halves, counted, device = gang.run(tensors)[0]
    np.testing.assert_array_equal(doubled, np.array([3, -4], np.float32), strict=True)
    np.testing.assert_array_equal(halves, np.array([1.5, -2], ml_dtypes.bfloat16), strict=True)
    np.testing.assert_array_equal(counted, np.arange(3), strict=True)
    assert device == "xla:0"


def test_a_probe_shows_on_every_device_and_is_given_back(gang):
    report = measure(gang._controller, 4 * MIB)
    limit = resolve_slice("v4-16").hbm_bytes_per_device
    assert [(r.rank, r.device, r.bytes_limit, r.emulated) for r in report.devices] == [
        (rank, f"cpu:{index}", limit, True) for rank in range(2) for index in range(4)
    ]
    for before, during, after in zip(report.probe.before, report.probe.during, report.devices, strict=True):
        assert during.bytes_used - before.bytes_used == 4 * MIB
        assert (after.bytes_used, after.peak_bytes) == (before.bytes_used, during.bytes_used)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: threading.Event().wait(), "host_stalled"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "host_crashed"),
    ],
    ids=["stall", "crash"],
)
def test_the_host_at_fault_is_named_and_a_restart_mends_the_gang(gang, fault, cause):
    with pytest.raises(tpu_ray.GangError) as failure:
        gang.run(make_steps(fault), timeout_s=60)
    assert (failure.value.diagnosis.cause, failure.value.diagnosis.hosts) == (cause, [1])
    gang.restart()
    assert gang.run(make_steps(int)) == [2, 2]


def test_a_runtime_with_too_few_devices_fails_the_init_check(gang):
    """On the cluster's second slice."""
    with pytest.raises(tpu_ray.GangError) as failure:
        tpu_ray.reserve("v4-16", framework="torch_xla", env={"CPU_NUM_DEVICES": "2"})
    assert failure.value.diagnosis.cause == "topology_unavailable"
    assert "2 local devices came up, not 4" in failure.value.diagnosis.summary


@pytest.mark.parametrize(("differ", "cause"), [("program", "program_mismatch"), ("weights", "hosts_independent")])
def test_hosts_that_train_are_compared(gang, differ, cause):
    from tests.pod.workloads.torch_apart import Apart

    with pytest.raises(tpu_ray.GangError) as raised:
        tpu_ray.train(gang, partial(Apart, 0.05, differ), tpu_ray.TrainConfig(steps=10, batch_size=32))
    assert raised.value.diagnosis.cause == cause
