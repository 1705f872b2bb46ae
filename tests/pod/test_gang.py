"""Calls on a v4-32."""

import os
import signal
import subprocess
import sys
import threading
import time
import zlib

import numpy as np
import psutil
import pytest
import ray

import tpu_ray
from tests.failures import failure_of
from tests.pod.pods import is_running, live_placement_groups
from tests.waiting import wait_until
from tpu_ray.deploy.connect import joined


@pytest.fixture(scope="module")
def shared_gang(v4_32):
    with joined(v4_32), tpu_ray.reserve("v4-32", env={"GREETING": "hi there", "JAX_ENABLE_X64": "1"}) as gang:
        yield gang


def make_collective(rank=None, instead=None):
    """A sum over all hosts. One of them does something else first."""

    def collective():
        import jax.numpy as jnp
        from jax.experimental import multihost_utils

        own = tpu_ray.current_host().rank
        if own == rank and instead() == "skip":
            return None
        return int(multihost_utils.process_allgather(jnp.array(own)).sum())

    return collective


def test_hosts_form_one_machine_and_are_awkward(gang):
    def look():
        import tempfile

        import jax

        host = tpu_ray.current_host()
        assert host.process_index == jax.process_index()
        return host, len(jax.devices()), os.getcwd(), tempfile.gettempdir()

    hosts, devices, working, temporary = zip(*gang.run(look), strict=True)
    assert [(host.rank, host.worker_id, host.num_hosts) for host in hosts] == [(rank, rank, 4) for rank in range(4)]
    assert all(host.process_index != host.rank for host in hosts)
    assert devices == (16,) * 4
    assert len({os.getcwd(), *working}) == 5
    assert len(set(temporary)) == 4
    assert gang.run(make_collective()) == [6] * 4


def test_one_group_holds_every_chip_and_the_head(gang):
    [group] = live_placement_groups()
    assert list(group["bundles"].values()).count({"TPU": 4.0}) == 3
    assert group["bundles"][0] == {"TPU": 4.0, "TPU-v4-32-head": 1.0}


def test_env_applies_before_any_import(gang):
    found = gang.run(lambda: (os.environ["GREETING"], sys.modules["jax"].config.jax_enable_x64))
    assert found == [("hi there", True)] * 4


def test_arguments_of_every_kind(gang):
    large = np.arange(20_000_000, dtype=np.int32)
    own = tpu_ray.per_host(["a", "b", ray.put("c"), "d"])
    found = gang.run(
        lambda array, item, refs, scale: (int(array[-1]), item, refs[0]["x"] * scale),
        large,
        own,
        [ray.put({"x": 2})],
        kwargs={"scale": tpu_ray.per_host(range(4))},
    )
    assert found == [(19_999_999, item, 2 * rank) for rank, item in enumerate("abcd")]
    with pytest.raises(ValueError, match="per_host has 2 items, but the gang has 4 hosts"):
        gang.run(print, tpu_ray.per_host("ab"))


def test_calls_keep_their_order_even_when_a_large_one_goes_first(gang):
    seen = gang.spawn(list)
    pending = [
        gang.submit(lambda own, n, _: own.append(n), seen, n, bytes(5_000_000 * (n % 10 == 0))) for n in range(40)
    ]
    assert seen.copy() == [list(range(40))] * 4
    assert all(call.done() for call in pending)


def test_an_actor_keeps_none_of_a_large_argument_that_it_has_relayed(gang):
    actor = psutil.Process(gang.run(os.getpid)[1]).parents()[1]
    before, payload = actor.memory_info().rss, os.urandom(40 * 2**20)
    assert gang.run(zlib.crc32, payload) == [zlib.crc32(payload)] * 4
    assert actor.memory_info().rss - before < len(payload) / 4


def test_a_typo_keeps_spawned_objects_and_a_restart_does_not(gang):
    class Counter:
        def __init__(self, start):
            self.value = start

        def add(self, amount=1):
            self.value += amount
            return self.value

    counter = gang.spawn(Counter, tpu_ray.per_host([0, 10, 20, 30]))
    typo = failure_of(counter.ad, 1)
    assert (typo.cause, typo.hosts) == ("user_error", [0, 1, 2, 3])
    assert counter.add(amount=2) == [2, 12, 22, 32]
    before = gang.run(os.getpid)
    gang.restart()
    assert not any(map(is_running, before))
    assert "spawned before the last restart" in failure_of(counter.add).summary


def test_an_exception_arrives_while_the_others_sit_in_a_collective(gang):
    pids = gang.run(os.getpid)
    found = failure_of(gang.run, make_collective(2, lambda: int("boom")))
    assert (found.cause, found.hosts) == ("user_error", [2])
    assert 'int("boom")' in found.evidence
    assert "ValueError" in found.evidence
    assert not any(map(is_running, pids))
    assert "restart()" in failure_of(gang.run, int).fix


def test_runtimes_survive_an_exception_on_one_host_only_if_no_collective_is_left_behind(gang):
    def work(kept, collective):
        import jax

        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        rows = jax.make_array_from_process_local_data(split, np.zeros(4))
        assert tpu_ray.current_host().rank != 1
        if collective:
            kept.append(rows.sum())

    kept = gang.spawn(list)
    assert failure_of(gang.run, work, kept, False).hosts == [1]
    assert kept.copy() == [[]] * 4
    assert failure_of(gang.run, work, kept, True).hosts == [1]
    assert "restart()" in failure_of(gang.run, int).fix


@pytest.mark.parametrize("rank", [1, 3], ids=["peer", "coordinator"])
def test_the_host_that_crashed_is_blamed_and_not_the_survivors_that_raise(gang, rank):
    gang.run(make_collective())
    found = failure_of(gang.run, make_collective(rank, lambda: os.kill(os.getpid(), signal.SIGSEGV)))
    assert (found.cause, found.hosts) == ("host_crashed", [rank])
    assert "SIGSEGV" in found.summary


def test_the_host_that_crashed_is_blamed_when_survivors_hang(gang):
    found = failure_of(gang.run, lambda: os._exit(7) if tpu_ray.current_host().rank == 0 else threading.Event().wait())
    assert (found.cause, found.hosts) == ("host_crashed", [0])


@pytest.mark.parametrize(
    ("rank", "instead", "in_stack"),
    [
        (1, lambda: time.sleep(999), "in <lambda>"),
        (3, lambda: sum(range(10**15)), "in <lambda>"),
        (3, lambda: os.kill(os.getpid(), signal.SIGSTOP), "stopped by a signal"),
        (0, lambda: "skip", "returned from the call"),
    ],
    ids=["sleeps", "coordinator spins holding the GIL", "coordinator is stopped", "skips the collective"],
)
def test_a_timeout_names_the_host_that_is_not_in_the_collective(gang, rank, instead, in_stack):
    gang.run(make_collective())
    found = failure_of(gang.run, make_collective(rank, instead), timeout_s=2)
    assert (found.cause, found.hosts) == ("host_stalled", [rank])
    own, others = found.evidence.split("\nhosts ")
    assert in_stack in own
    assert "process_allgather" in others


def test_a_call_without_a_timeout_ends_when_a_host_has_skipped_a_collective(two_v4_16, user):
    code = f"""
import ray, tpu_ray
from tpu_ray.deploy.connect import joined
def skip_on_host_0():
    from jax.experimental.multihost_utils import sync_global_devices
    for _ in range(1 + tpu_ray.current_host().rank):
        sync_global_devices("all")
with joined({two_v4_16!r}), tpu_ray.reserve("v4-16", timeouts={{"collective_s": 3}}) as gang:
    gang.run(skip_on_host_0)
"""
    assert "program_mismatch on host 1" in (failed := user.python("-c", code).finish(1)).stderr
    assert "raise the timeout collective_s" in failed.stderr


def test_no_host_is_named_when_all_agree(gang):
    found = failure_of(gang.run, lambda: time.sleep(999), timeout_s=1)
    assert (found.cause, found.hosts) == ("host_stalled", [])
    assert found.evidence.startswith("hosts 0-3")


def test_a_dead_actor_takes_its_runtime_along_and_is_replaced(gang):
    runtime = psutil.Process(gang.run(os.getpid)[2])
    helper = gang.run(lambda: subprocess.Popen(["sleep", "999"]).pid)[2]
    pending = gang.submit(time.sleep, 999)
    runtime.parent().parent().kill()
    found = failure_of(pending.result)
    assert (found.cause, found.hosts) == ("host_crashed", [2])
    wait_until(lambda: not is_running(runtime.pid) and not is_running(helper))
    gang.restart()
    assert gang.run(make_collective()) == [6] * 4


def test_ray_inside_a_call_is_refused(gang):
    found = failure_of(gang.run, lambda: __import__("ray").get(__import__("ray").put(1)))
    assert found.cause == "unsupported_call"


def test_memory_is_read_on_every_device(gang):
    def hold():
        import jax

        return [jax.device_put(np.ones(2**20, np.uint8), jax.local_devices()[tpu_ray.current_host().rank])]

    gang.restart()
    held = gang.spawn(hold)
    readings = gang.memory()
    assert [reading.bytes_used for reading in readings] == [2**20 * (index % 5 == 0) for index in range(16)]
    assert {(reading.bytes_limit, reading.emulated) for reading in readings} == {(int(30.75 * 2**30), True)}
    assert (readings.total["bytes_used"], [host["bytes_used"] for host in readings.hosts]) == (2**22, [2**20] * 4)
    assert "Emulated" in str(readings)
    del held
    assert {reading.bytes_used for reading in gang.memory()} == {0}
    assert max(reading.peak_bytes for reading in gang.memory()) == 2**20


def test_an_array_sharded_across_hosts_cannot_be_returned(gang):
    def sharded():
        import jax

        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        return jax.make_array_from_process_local_data(split, np.zeros(4))

    assert "sharded across hosts" in failure_of(gang.run, sharded).summary


def test_a_single_host_request_gets_no_host_of_a_larger_slice(gang):
    found = failure_of(tpu_ray.reserve, "v4-8", timeouts={"slice_join_s": 0})
    assert found.cause == "host_missing"
    assert "1 x v4-32" in found.evidence


def test_a_busy_slice_says_who_has_it(gang, user, v4_32):
    found = failure_of(tpu_ray.reserve, "v4-32", timeouts={"slice_busy_s": 0})
    assert found.cause == "slice_busy"
    assert f"pid {os.getpid()}" in found.summary
    [live] = user.tpu_ray("status", "--cluster", v4_32, "--json").finish().json["slices"]
    assert live["state"] == "busy"
    assert f"pid {os.getpid()}" in live["held_by"][0]
