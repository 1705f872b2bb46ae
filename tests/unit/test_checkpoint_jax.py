import errno
import json
import os
import re
import statistics
import subprocess
import sys
from functools import partial

import pytest

from tests.standins.gcs import fake_gcs
from tests.standins.workers import WorkerDied, forked_workers
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError
from tpu_ray.core.files import grpc_fix
from tpu_ray.host.probes.network import free_port

pytestmark = pytest.mark.slow


def _call(name, *args):
    from tests.unit import checkpoint_hosts

    return getattr(checkpoint_hosts, name)(*args)


def joined(workers, count, devices):
    """Gives a function that calls one from checkpoint_hosts in every process."""
    port = free_port("127.0.0.1")
    workers.each(_call, [("join", port, count, index, devices) for index in range(count)])
    return partial(workers, _call)


@pytest.fixture(scope="module")
def gcs():
    with fake_gcs() as gcs:
        yield gcs


@pytest.fixture(scope="module")
def workers(gcs):
    with forked_workers(5, ["tests.unit.checkpoint_hosts"]) as workers:
        yield workers


@pytest.fixture(scope="module")
def two_hosts(workers):
    return joined(workers[:2], 2, devices=2)


@pytest.fixture(scope="module")
def one_host(workers):
    return joined(workers[2:3], 1, devices=3)


@pytest.fixture(scope="module")
def doomed(workers):
    return joined(workers[3:], 2, devices=2)


def save_and_commit(hosts, store, step, seed):
    store.begin(step)
    saved = hosts("save", store.state_location(step), seed)
    store.commit(step, {}, [], keep=1)
    return saved[0][0], [compiles for _, compiles in saved]


@pytest.mark.parametrize("place", ["local", "bucket", "hierarchical"])
def test_restores_every_bit_on_any_mesh_and_compiles_nothing(two_hosts, one_host, tmp_path, place):
    store = CheckpointStore(str(tmp_path / "run [1] #2") if place == "local" else f"gs://{place}/round trip")
    saved, compiles = save_and_commit(two_hosts, store, 5, seed=1)
    assert compiles == [0, 0]
    assert two_hosts("restore", store.state_location(5), 0) == [(saved, 0)] * 2
    assert two_hosts("restore", store.state_location(5), -1) == [(saved, 0)] * 2
    assert one_host("restore", store.state_location(5), -1) == [(saved, 0)]

    # The same step again, from fewer hosts: nothing of the first save may be remembered.
    again, compiles = save_and_commit(one_host, store, 5, seed=2)
    assert (again != saved, compiles) == (True, [0])
    assert two_hosts("restore", store.state_location(5), 0) == [(again, 0)] * 2
    assert store.read(5) == {}


def test_orbax_asks_what_kind_a_bucket_is(one_host):
    """That is as far as a zonal one can be taken: Tensorstore's gRPC driver can't be given another address."""
    assert one_host("storage_drivers", "bucket", "hierarchical", "zonal") == [["gcs", "gcs", "gcs_grpc"]]


def test_a_pruned_step_leaves_no_empty_folder(one_host, gcs):
    store = CheckpointStore("gs://hierarchical/pruned")
    save_and_commit(one_host, store, 1, seed=1)
    assert "hierarchical/pruned/step-00000001/state/" in gcs.folders
    store.begin(1)
    assert not [name for name in (*gcs.objects, *gcs.folders) if "pruned/step-" in name]


def test_the_advice_for_blocked_grpc_works(gcs, monkeypatch):
    monkeypatch.setattr(gcs, "grpc", "refused")
    advised = dict(re.findall(r"([A-Z_]+)=(\w+)", grpc_fix()))
    gcs.requests.clear()
    with forked_workers(1, ["tests.unit.checkpoint_hosts"], advised) as workers:
        host = joined(workers, 1, devices=1)
        host("save_plain", "gs://hierarchical/blocked", {"count": 3})
        assert host("restore_as", "gs://hierarchical/blocked", {"count": ((), "int32")}) == [{"count": 3}]
    assert not [request for request in gcs.requests if request.method == "CONNECT"]


def test_the_next_step_may_donate_the_state_at_once(two_hosts, tmp_path):
    assert two_hosts("save_while_donating", str(tmp_path)) == [{1.0}, {1.0}]


def test_python_scalars_and_an_empty_state_are_saved(two_hosts, tmp_path):
    two_hosts("save_plain", str(tmp_path / "scalars"), {"count": 3, "rate": 0.5})
    shapes = {"count": ((), "int32"), "rate": ((), "float32")}
    assert two_hosts("restore_as", str(tmp_path / "scalars"), shapes) == [{"count": 3, "rate": 0.5}] * 2
    two_hosts("save_plain", str(tmp_path / "empty"), {})
    assert two_hosts("restore_as", str(tmp_path / "empty"), {}) == [{}, {}]


def test_another_kind_of_state_or_a_newer_format_is_refused(one_host, tmp_path):
    one_host("save_plain", str(tmp_path), {"count": 3})
    with pytest.raises(InputError, match=r"state.count is int32\[\] there and float32\[2\] here; state.new is absent"):
        one_host("restore_as", str(tmp_path), {"count": ((2,), "float32"), "new": ((), "int32")})
    (tmp_path / "arrays.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        one_host("restore_as", str(tmp_path), {"count": ((), "int32")})


@pytest.mark.parametrize("full_process", [0, 1])
def test_a_full_disk_fails_every_host_at_once_and_costs_nothing(two_hosts, tmp_path, full_process):
    store = CheckpointStore(str(tmp_path))
    saved, _ = save_and_commit(two_hosts, store, 1, seed=1)
    errors = two_hosts("save_with_no_room", store.state_location(2), full_process)
    own, secondary = errors[full_process], errors[1 - full_process]
    assert (type(own), own.errno) == (OSError, errno.EFBIG)
    assert type(secondary).__name__ == "SaveFailedElsewhere"
    assert os.strerror(errno.EFBIG) in str(secondary)

    store.discard(2)
    assert two_hosts("restore", store.state_location(1), 0) == [(saved, 0)] * 2
    saved, _ = save_and_commit(two_hosts, store, 2, seed=2)
    assert two_hosts("restore", store.state_location(2), 0) == [(saved, 0)] * 2


def test_a_read_only_bucket_fails_the_save(two_hosts, gcs):
    gcs.buckets.add("locked")
    gcs.read_only.add("locked")
    with pytest.raises(OSError, match="denied"):
        two_hosts("save", "gs://locked/state", 1)


def test_nothing_is_written_until_every_host_has_reached_the_save(two_hosts, tmp_path):
    for process in (0, 1):
        with pytest.raises(TimeoutError, match="Not every host has reached the save"):
            two_hosts("save_alone", str(tmp_path), process)
    assert os.listdir(tmp_path) == []
    two_hosts("save_plain", str(tmp_path), {"count": 1})


def test_a_save_cut_short_by_a_kill_costs_nothing(one_host, doomed, tmp_path):
    store = CheckpointStore(str(tmp_path))
    saved, _ = save_and_commit(one_host, store, 1, seed=1)
    with pytest.raises(WorkerDied):
        doomed("die_while_saving", store.state_location(2))
    assert os.path.isdir(store.state_location(2))
    assert (store.steps(), store.read(1)) == ([1], {})
    assert one_host("restore", store.state_location(1), 0) == [(saved, 0)]
    saved, _ = save_and_commit(one_host, store, 2, seed=2)
    assert one_host("restore", store.state_location(2), 0) == [(saved, 0)]


def test_memory_files_and_threads_stay_flat_from_save_to_save(two_hosts, tmp_path):
    for usage in two_hosts("usage_after_each_save", str(tmp_path), 32):
        early, late = (
            [statistics.median(column) for column in zip(*part, strict=True)] for part in (usage[2:9], usage[-7:])
        )
        assert late[0] - early[0] < 20 * 2**20  # Each host writes 25 MiB a save.
        assert late[1] <= early[1] + 2
        assert late[2] <= early[2]


def test_importing_starts_no_thread_and_no_backend():
    script = """
import sys, jax, psutil
threads = psutil.Process().num_threads()
import tpu_ray.frameworks.jax.checkpoint
print(psutil.Process().num_threads() - threads, "ray" in sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Refused once a backend is up.
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "False"]
