"""From what hosts show to who is at fault."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.waiting import wait_until
from tpu_ray.core.messages import Devices, Exited, HostView, Phase, Progress, Raised, Stack, Unreachable
from tpu_ray.core.redaction import remember
from tpu_ray.diagnosis.agreement import diagnose_devices, diagnose_losses, diagnose_state
from tpu_ray.diagnosis.failure import diagnose_failure, first_causes
from tpu_ray.diagnosis.pace import diagnose_slow_host
from tpu_ray.diagnosis.stall import diagnose_stall, diagnose_start
from tpu_ray.host.probes.stack import _cpu_s, is_dead, is_stopped, read_stack

WAITING = Stack(("train.py:9 in main", "/env/jax/_src/array.py:640 in _value"), "x", on_lock=True)
READING = Stack(("train.py:7 in main",), "data = file.read()")
GLOO = "JaxRuntimeError: UNKNOWN: Gloo all-reduce failed: Connection closed by peer [127.0.0.1]:4000"


def stall(*hosts):
    return diagnose_stall([HostView(rank, *host) for rank, host in enumerate(hosts)], "stuck", "the setting")


def test_echoes_never_win_however_early_they_come():
    failures = [(0, Raised(GLOO, GLOO)), (1, Exited(-signal.SIGABRT, GLOO)), (2, Exited(-signal.SIGKILL, GLOO))]
    [cause] = first_causes([diagnose_failure(rank, failure, "f") for rank, failure in failures])
    assert (cause.cause, cause.hosts) == ("host_crashed", [2])


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (Exited(-signal.SIGTERM), "preempted"),
        (Exited(-signal.SIGKILL, out_of_memory=True), "host_memory_exhausted"),
        (Unreachable("gone", node_answers=False), "host_lost"),
        (Unreachable("gone", node_answers=False, preempted=True), "preempted"),
        (Unreachable("killed by SIGKILL by OOM killer due to high memory usage, or ray stop", True), "host_crashed"),
        (Unreachable("Task was killed due to the node running low on memory", True), "host_memory_exhausted"),
        (Raised("E: x", "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 63G of 30G"), "hbm_exhausted"),
        (
            Raised("ConnectionResetError: x", "ConnectionResetError: [Errno 104] Connection reset by peer"),
            "storage_error",
        ),
    ],
)
def test_causes(failure, cause):
    found = diagnose_failure(3, failure, "f")
    assert (found.cause, found.hosts) == (cause, [3])


def test_a_secret_is_masked_before_the_message_is_cut():
    remember(secret := "s3cret" + "x" * 400)
    assert "s3cret" not in str(diagnose_failure(0, Raised(f"ValueError: {secret}", secret), "f"))


def test_steps_come_before_stacks():
    assert stall((Progress(8, 6), WAITING), (Progress(6, 6), WAITING), (Progress(8, 6), WAITING)).hosts == [1]
    assert stall((Progress(8, 6), READING), (Progress(6, 6), READING), (Progress(8, 6), WAITING)).hosts == [1]


def test_stacks_decide_when_steps_agree():
    assert stall((Progress(5, 5), WAITING), (Progress(5, 5), READING)).hosts == [1]


def test_hosts_that_wait_for_one_that_ran_ahead_are_not_blamed():
    assert stall((Progress(5, 5), WAITING), (Progress(5, 5), WAITING), (Progress(9, 9), READING)).hosts == [2]


def test_no_host_is_named_when_all_wait_alike():
    found = stall(*[(Progress(5, 4), WAITING)] * 4)
    assert found.hosts == []
    assert "network_blocked" in found.alternatives


@pytest.mark.parametrize(
    ("phases", "cause", "hosts"),
    [
        ([Phase.JOINING, Phase.IMPORTING, Phase.JOINING], "host_missing", [1]),
        ([Phase.JOINING] * 3, "network_blocked", []),
        ([Phase.FINDING_DEVICES] * 3, "topology_unavailable", []),
    ],
)
def test_a_start_that_never_ends(phases, cause, hosts):
    found = diagnose_start([HostView(rank, Progress(phase=phase), WAITING) for rank, phase in enumerate(phases)], 9)
    assert (found.cause, found.hosts) == (cause, hosts)


def test_devices_must_add_up_to_the_slice():
    whole = Devices("tpu", 0, 2, 4, 8)
    assert diagnose_devices([whole, whole], "tpu", 4) is None
    alone = diagnose_devices([whole, Devices("tpu", 0, 1, 4, 4)], "tpu", 4)
    assert (alone.cause, alone.hosts) == ("hosts_independent", [1])


def test_the_odd_copy_is_named():
    assert diagnose_losses(1, [float("nan")] * 3) is None
    assert diagnose_losses(1, [2.5, 2.5, 2.6]).hosts == [2]
    assert diagnose_state(1, [{"w": 1, "b": 2}, {"w": 1, "b": 3}, {"w": 1, "b": 2}]).hosts == [1]


def test_only_a_steadily_slow_host_brings_a_warning():
    usual = [0.01] * 20
    assert diagnose_slow_host([usual, [0.01] * 12 + [2] * 8, usual], 0.2) is None
    assert diagnose_slow_host([usual, [0.2] * 20, usual], 0.3).hosts == [1]


@pytest.mark.slow
def test_stacks_are_read_where_py_spy_may_not_attach(tmp_path, monkeypatch):
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    code = (
        "from tpu_ray.runtime.stacks import *\nshow_stack_on_signal(Path.cwd())\ndef spin(): sum(range(10**15))\nspin()"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as process:
        try:
            wait_until(lambda: read_stack(process.pid, tmp_path).frames[-1:] == ("<string>:3 in spin",))
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: is_stopped(process.pid))
            assert stall((Progress(), WAITING), (Progress(), read_stack(process.pid, tmp_path))).hosts == [1]
        finally:
            process.kill()


def test_a_loader_that_hangs_is_shown_in_place_of_the_thread_that_waits_for_it(tmp_path):
    code = """from tpu_ray.runtime.stacks import *
import numpy, threading, tpu_ray, tpu_ray.training.loader as loading
class Hangs:
    def batch(self, rows): return numpy.zeros(1) if rows.step == 1 else threading.Event().wait()
show_stack_on_signal(Path.cwd())
rows, config = tpu_ray.Rows(0, 1, "train", 1, (0,)), tpu_ray.TrainConfig(steps=2, batch_size=1)
loader = loading.BatchLoader(Hangs(), rows, config, print)
loader.load_ahead(), loader.advance(), loader.peek()"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as process:
        try:
            wait_until(lambda: "<string>:4 in batch" in read_stack(process.pid, tmp_path).frames)
        finally:
            process.kill()


# Each line of input starts a thread that spends 0.2 s of CPU. One that is given a name stays, and any other ends.
BURNER = """import sys, threading, time
def burn(name):
    if name: open("/proc/thread-self/comm", "wb", 0).write(name)
    while time.thread_time() < 0.2: pass
    if name: print(flush=True), threading.Event().wait()
print(flush=True)
for line in sys.stdin.buffer:
    (thread := threading.Thread(target=burn, args=[line.strip()], daemon=True)).start()
    if not line.strip(): thread.join(), print(flush=True)"""


def test_on_a_tpu_threads_that_have_ended_count_as_work_and_named_ones_do_not(monkeypatch):
    def after(name):
        child.stdin.write(name + b"\n")
        child.stdout.readline()
        return _cpu_s(process, False), _cpu_s(process, True)

    with subprocess.Popen([sys.executable, "-c", BURNER], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        began = _cpu_s(process := psutil.Process(child.pid), False)
        assert after(b"") == pytest.approx((began + 0.2, began + 0.2), abs=0.08)
        assert after(b"tpu_driver") == pytest.approx((began + 0.2, began + 0.4), abs=0.08)
        # A thread that was listed, and has ended by the time its name is read.
        threads = process.threads()
        monkeypatch.setattr(process, "threads", lambda: [threads[0]._replace(id=2**30), *threads])
        assert _cpu_s(process, False) == pytest.approx(began + 0.2, abs=0.08)


def test_a_killed_process_counts_as_dead_before_it_has_had_the_time_to_end():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        # On this thread's core and at the lowest priority, it stays as it is while this thread runs.
        cores = os.sched_getaffinity(0)
        os.sched_setscheduler(child.pid, os.SCHED_IDLE, os.sched_param(0))
        try:
            for pid in (0, child.pid):
                os.sched_setaffinity(pid, [min(cores)])
            assert not is_dead(child.pid)
            child.kill()
            assert is_dead(child.pid)
        finally:
            os.sched_setaffinity(0, cores)
    assert is_dead(child.pid)
