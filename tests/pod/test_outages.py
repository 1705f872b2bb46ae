"""What a run depends on besides its hosts: storage, Ray's head, the network, the terminal and the run folder."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.pod.commands import TEST_WORKLOADS
from tests.pod.pods import is_running
from tests.pod.test_recovery import Gate
from tests.records import read_events
from tests.standins.gcs import fake_gcs
from tests.standins.gcs_access import ACCOUNT
from tests.standins.network import linked_namespaces
from tests.waiting import wait_until

JOB = ("slice=v4-16", "pipeline.stages=[train]")
OVER_A_SLOW_LINK = """
import os, subprocess, time, tpu_ray
with tpu_ray.emulate("v4-16", dashboard=False):
    gang = tpu_ray.reserve("v4-16", framework=None, timeouts={"heartbeat_s": 5})
    subprocess.run("tc qdisc add dev lo root tbf rate 32mbit burst 256kb latency 50ms".split(), check=True)
    began = time.monotonic()
    sizes = map(len, gang.run(lambda: os.urandom(40_000_000 * tpu_ray.current_host().rank)))
    print(*sizes, time.monotonic() - began > 5, *gang.run(lambda: "alive"))
"""


def small_job_command(*overrides):
    return [sys.executable, "-m", "pipelines.run", "--config-dir", TEST_WORKLOADS, "workload=quirky", *JOB, *overrides]


def kill_gcs(run):
    [gcs] = [own for own in psutil.Process(run.process.pid).children(recursive=True) if own.name() == "gcs_server"]
    gcs.kill()


@pytest.mark.parametrize("when", ["from the start", "later"])
def test_a_bucket_that_refuses_checkpoints_is_named_at_once(user, two_v4_16, when):
    gate = Gate(user, 3)
    with fake_gcs() as gcs:
        job = (*JOB, f"cluster={two_v4_16}", "checkpoint.dir=gs://bucket/run", "checkpoint.every=4", *gate.overrides)
        gcs.read_only = {"bucket"} if when == "from the start" else set()
        run = user.small_job(
            *job, "pipeline.stages=[preflight,train]", *(f"runtime.env.{k}={v}" for k, v in gcs.env.items())
        )
        if when == "later":
            run.wait_for(gate.is_reached)
            gcs.read_only.add("bucket")
            gate.open()
        summary = run.finish(1).summary
    assert (summary["diagnosis"]["cause"], summary["restarts"]) == ("storage_error", 0)
    assert f"Grant {ACCOUNT} a role on that bucket that has `storage.objects." in summary["diagnosis"]["fix"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
@pytest.mark.parametrize("lost", ["checkpoint", "weights"])
def test_a_full_run_folder_ends_the_run_with_a_summary(user, two_v4_16, lost):
    # Only hosts that the driver starts can see its disk.
    cluster, gate = "emulate" if lost == "checkpoint" else two_v4_16, Gate(user, 7)
    overrides = (f"cluster={cluster}", "train.steps=10", "checkpoint.every=4", "hydra.run.dir=disk/run")
    own_disk = 'mkdir disk && mount -t tmpfs -o size=4m none disk && "$@"; echo "exit $?"; cp -r disk/run .'
    command = ["unshare", "--mount", "sh", "-c", own_disk, "sh", *small_job_command(*overrides, *gate.overrides)]
    options = {"cwd": user.folder, "env": os.environ | user.env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **options) as run:
        disk = Path(f"/proc/{run.pid}/root{user.folder}/disk")
        try:
            wait_until(gate.is_reached, 200)
            with suppress(OSError):
                (disk / "ballast").write_bytes(bytes(2**22))
        finally:
            gate.open()
        output = run.communicate()[0]
    assert output.endswith("exit 1\n"), output
    assert "Traceback" not in output
    assert ("add: resume=" in output) == (lost == "checkpoint")
    summary = json.loads((user.folder / "run/summary.json").read_text())
    assert (summary["status"], summary["diagnosis"]["cause"], summary["restarts"]) == ("failed", "storage_error", 0)
    assert "is full" in summary["diagnosis"]["fix"]
    assert all((step / "commit.json").exists() for step in user.folder.glob("run/checkpoints/step-*"))
    assert not list(user.folder.glob("run/*.partial"))


def test_when_the_gcs_dies_the_run_saves_says_so_and_can_be_resumed(user, two_v4_16):
    job = (*JOB, "checkpoint.every=1000000", "timeouts.head_s=3")
    run = user.small_job(*job, "cluster=emulate", "train.steps=1000000", "runtime.env.QUIRK=slow_host")
    run.wait_for_step(3)
    kill_gcs(run)
    summary = run.finish(1).summary
    assert (summary["status"], summary["diagnosis"]["cause"]) == ("failed", "host_lost")
    assert "Ray's head" in run.stderr
    assert f"add: resume={run.folder}" in run.stdout
    assert run.saved_steps == [summary["steps"]] == [run.losses[-1][0]]
    assert user.mlflow().get_run(summary["mlflow_run_id"]).info.status == "FAILED"
    wait_until(lambda: not any(is_running(run.runtime_pid(rank)) for rank in (0, 1)))

    resumed = user.small_job(
        *job, f"cluster={two_v4_16}", f"train.steps={summary['steps'] + 1}", f"resume={run.folder}"
    )
    assert [step for step, _ in resumed.finish().losses] == [summary["steps"] + 1]


def test_when_the_gcs_dies_a_script_ends_and_its_files_come_back(user):
    code = "import time; open('result', 'w').write('kept'); print('written'); time.sleep(999)"
    run = user.exec("v4-8", "emulate", "-c", code)
    run.wait_for(lambda: "written" in run.stdout)
    kill_gcs(run)
    assert "Ray's head" in run.finish(1).summary["diagnosis"]["summary"]
    assert (run.folder / "files/host0/result").read_text() == "kept"


def test_a_reply_that_takes_longer_than_the_heartbeats_deadline_is_no_dead_host():
    with linked_namespaces(1) as [machine]:
        done = subprocess.run(machine.command(sys.executable, "-c", OVER_A_SLOW_LINK), capture_output=True, text=True)
    assert done.stdout.endswith("0 40000000 True alive alive\n"), done.stdout + done.stderr


def test_a_paused_terminal_holds_nothing_up(user, two_v4_16):
    ours, theirs = os.pipe()
    os.write(theirs, b"\n" * fcntl.fcntl(theirs, fcntl.F_GETPIPE_SZ))
    command = small_job_command(f"cluster={two_v4_16}", "train.steps=9", "verbose=true", "hydra.run.dir=run")
    with subprocess.Popen(command, cwd=user.folder, env=os.environ | user.env, stdout=theirs, stderr=theirs) as run:
        os.close(theirs)
        with open(ours) as terminal:
            try:
                wait_until((user.folder / "run/summary.json").exists, 120)
            finally:
                shown = terminal.read()
    assert run.returncode == 0
    assert shown.index("Reserved") < shown.index("[train] 9 steps") < shown.index("Run folder")


def test_a_hung_run_folder_holds_no_step_up_and_loses_no_event(user, two_v4_16):
    gate = Gate(user, 6)
    run = user.small_job(*JOB, f"cluster={two_v4_16}", "train.steps=30", "checkpoint.dir=saved", *gate.overrides)
    gate.wait_for(run)

    def lease():
        with suppress(BlockingIOError):
            return fcntl.fcntl(events, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0

    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        # While the lease is held, opening the file to write to it blocks.
        with (run.folder / "events.jsonl").open() as events:
            wait_until(lease)
            gate.open()
            run.wait_for((user.folder / "saved/step-00000030/commit.json").exists)
            assert max(event.get("step", 0) for event in read_events(run.folder)) < 6
    finally:
        signal.signal(signal.SIGIO, before)
    assert [step for step, _ in run.finish().losses] == list(range(1, 31))
