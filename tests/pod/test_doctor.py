"""tpu-ray doctor, status and memory, on pods that are healthy and on pods that are not."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import tpu_ray
from tests.failures import failure_of
from tests.standins.hosts import install_package
from tests.standins.metadata import fake_metadata, gce_values
from tests.standins.network import linked_namespaces
from tests.waiting import wait_until
from tpu_ray.cluster.local import registry
from tpu_ray.cluster.survey import survey
from tpu_ray.slices.shape import resolve_slice

MENDED = {"TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * 4)}


def causes(report):
    return {(found["cause"], tuple(found["hosts"]), found["severity"]) for found in report["findings"]}


def test_a_healthy_slice(user, two_v4_16):
    report = user.tpu_ray("doctor", "--slice", "v4-16", "--cluster", two_v4_16, "--json").finish().json
    assert (report["diagnosis"], report["findings"], report["emulated"], report["devices"]) == (None, [], True, 8)
    assert "TPU_PROCESS_ADDRESSES" in report["variables"]


def test_a_fault_among_several_slices_is_named_by_slice_and_worker(user, two_v4_16):
    both = ("--slice", "v4-16", "--num-slices", "2", "--cluster", two_v4_16)
    report = user.tpu_ray("doctor", *both, "--env", "TPU_WORKER_ID=0", "--json").finish(1).json
    assert (report["hosts"], causes(report)) == (4, {("bad_environment", (1, 3), "error")})
    first, second = report["slices"]
    who = f"(host 1 is worker 1 of {first} at 127.0.0.1, host 3 is worker 1 of {second} at 127.0.0.1)"
    assert first != second
    assert report["diagnosis"]["summary"].endswith(who)


def test_memory_with_a_probe_and_one_that_cannot_fit(user, v4_8):
    where = ("memory", "--slice", "v4-8", "--cluster", v4_8)
    report = user.tpu_ray(*where, "--probe", "64MiB", "--json").finish().json
    before, during, after = ([r["bytes_used"] for r in report["probe"][when]] for when in ("before", "during", "after"))
    assert before == after == [0] * 4
    assert all(64 * 2**20 <= used < 65 * 2**20 for used in during)
    assert report["total"]["bytes_limit"] == 4 * int(30.75 * 2**30)
    assert 0 < report["hosts"][0]["ram"]["bytes_used"] < report["hosts"][0]["ram"]["bytes_limit"]
    assert "can't fit" in user.tpu_ray(*where, "--probe", "30GiB").finish(2).stderr


def test_a_blocked_port_is_named_before_any_runtime_waits_on_it(user):
    with linked_namespaces(1) as [machine]:
        # Emulated hosts are all on loopback, so the rule has to come before the kernel's own for local addresses.
        machine.ip("rule add pref 9 lookup local", "rule del pref 0", "rule add pref 5 ipproto 6 dport 8482 prohibit")
        doctor = ["doctor", "--slice", "v4-16", "--cluster", "emulate", "--env", "JAX_COORDINATOR_PORT=8482", "--json"]
        done = subprocess.run(machine.command(sys.executable, "-m", "tpu_ray.cli", *doctor), capture_output=True)
    found = json.loads(done.stdout)["diagnosis"]
    assert (done.returncode, found["cause"]) == (1, "network_blocked")
    assert 1 in found["hosts"]
    assert "8482" in found["summary"]


@pytest.fixture(scope="module")
def faulty_pod(tmp_path_factory):
    packages = tmp_path_factory.mktemp("packages")
    install_package(packages, "jaxlib", "0.10.1")
    with fake_metadata(gce_values(resolve_slice("v4-32"), 3)) as cloud:
        host_env = {
            0: {"TPU_VISIBLE_CHIPS": "0", "MY_TOKEN": "s3cret-value"},
            2: {"PYTHONPATH": str(packages)},
            3: {**cloud.env, "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"},
        }
        with tpu_ray.emulate("v4-32", host_env=host_env, dashboard=False) as pod:
            yield pod


@pytest.fixture
def pod(faulty_pod):
    """With new hosts in place of those that an earlier test has lost."""
    for rank in survey()[0].missing:
        faulty_pod.replace_host(rank)
    return faulty_pod


def test_all_that_is_wrong_with_a_pod_is_reported_together_and_then_a_lost_host_is_named(user, pod):
    [root] = registry.pods()[pod.address].glob("host1-*/root")
    holding = [
        sys.executable,
        "-c",
        "import sys; f = open(sys.argv[1]); print(flush=True); input()",
        root / "dev/accel2",
    ]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        doctor = user.tpu_ray("doctor", "--slice", "v4-32", "--cluster", pod.address, "--json").finish(1)
        assert holder.poll() is None
        holder.communicate(b"\n")
    assert causes(doctor.json) >= {
        ("device_busy", (1,), "error"),
        ("version_mismatch", (2,), "error"),
        ("bad_environment", (3,), "error"),
        ("bad_environment", (0,), "warning"),
    }
    assert str(holder.pid) in doctor.json["diagnosis"]["summary"] + doctor.json["diagnosis"]["evidence"]
    assert "s3cret" not in doctor.output

    with open(root / "dev/accel0"):
        found = failure_of(tpu_ray.reserve, "v4-32", framework=None, env=MENDED)
    assert (found.cause, found.hosts) == ("device_busy", [1])
    assert "driver" in str(found)

    (root / "dev").rename(root / "no dev")
    assert failure_of(tpu_ray.reserve, "v4-32", framework=None, env=MENDED).cause == "no_tpu_driver"
    (root / "no dev").rename(root / "dev")

    with tpu_ray.reserve("v4-32", framework=None, env=MENDED, timeouts={"chips_free_s": 1}) as gang:
        assert gang.run(lambda: os.environ.get("TPU_VISIBLE_CHIPS")) == [None] * 4
        with open(root / "dev/accel1"):
            found = failure_of(gang.restart)
        assert (found.cause, found.hosts) == ("device_busy", [1])
        gang.restart()
        pending = gang.submit(lambda: __import__("time").sleep(999))
        pod.kill_host(2)
        found = failure_of(pending.result)
        assert (found.cause, found.hosts) == ("host_lost", [2])
        assert failure_of(gang.restart).cause == "host_lost"
    wait_until(lambda: survey()[0].missing)
    found = failure_of(tpu_ray.reserve, "v4-32", timeouts={"slice_join_s": 0})
    assert (found.cause, found.hosts) == ("host_missing", [2])
    assert "worker 2 missing" in user.tpu_ray("status", "--cluster", pod.address).finish().stdout


def test_hosts_that_die_together_are_all_named_before_ray_has_noticed(user, pod):
    def actor_pid():
        return psutil.Process().parents()[1].pid

    with tpu_ray.reserve("v4-32", framework=None, env=MENDED) as gang:
        for pids in (os.getpid, actor_pid):
            _, first, _, second = gang.run(pids)
            last_actor = gang.run(actor_pid)[3]
            pending = gang.submit(time.sleep, 999)
            # Paused, so that the driver can't ask it in between the two kills.
            os.kill(last_actor, signal.SIGSTOP)
            os.kill(first, signal.SIGKILL)
            os.kill(second, signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.kill(last_actor, signal.SIGCONT)
            found = failure_of(pending.result)
            assert (found.cause, found.hosts) == ("host_crashed", [1, 3])
            gang.restart()

        pending = gang.submit(time.sleep, 999)
        pod.kill_host(1)
        pod.kill_host(2)
        found = failure_of(pending.result)
        assert (found.cause, found.hosts) == ("host_lost", [1, 2])
    where = ("--cluster", pod.address, "--json")
    doctor, status = user.tpu_ray("doctor", "--slice", "v4-32", *where), user.tpu_ray("status", *where)
    assert causes(doctor.finish(1).json) == {("host_missing", (1, 2), "error")}
    assert status.finish().json["slices"][0]["missing"] == [1, 2]
