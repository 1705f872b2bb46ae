"""A step that meets what an earlier one left: a cluster, the lock or a moved payload. Home is a temporary folder."""

import json
import os
import socket
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest

from tests.standins.gcloud import install_gcloud
from tests.standins.gcloud import node as tpu_node
from tests.waiting import wait_until
from tpu_ray.core.errors import GangError
from tpu_ray.deploy.gcloud import Gcloud
from tpu_ray.deploy.payload import Payload
from tpu_ray.deploy.remote import lock, node, steps
from tpu_ray.deploy.remote.home import StepError
from tpu_ray.deploy.transport import Step
from tpu_ray.deploy.up import bring_up, take_down

HOLD_THE_LOCK = """
import subprocess
from tpu_ray.deploy.remote.lock import locked
with locked(False):
    child = subprocess.Popen(["sleep", "60"], start_new_session=True)
    print(child.pid, flush=True)
    child.wait()
"""


class GoesOnError(Exception):
    pass


@pytest.mark.parametrize(
    ("clusters", "holders", "refusal"),
    [
        ([None, "a:6379"], [], "b: in another running cluster"),
        (["e:6379", "a:6379"], [], "b: in another running cluster"),
        (["a:6379", "a:6379"], None, "does not say whether it has a job"),
        (["a:6379", None], [], None),
        ([None, None], [], None),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_only_force_installs_where_a_job_may_run(clusters, holders, refusal, force):
    prepared = {name: {"cluster": cluster} for name, cluster in zip("ab", clusters, strict=True)}
    decided = {"token": "", "would_end": holders, "plan": {"lock": "", "framework": "jax", "python": "3.11"}}
    hosts = Mock(names=["a", "b"], ask=Mock(side_effect=[prepared, {"a": decided}, GoesOnError]))
    with pytest.raises(GangError, match=refusal) if refusal and not force else pytest.raises(GoesOnError):
        bring_up(hosts, Payload(), force, print)


def test_a_host_is_in_a_cluster_only_while_its_head_listens(monkeypatch):
    monkeypatch.setattr(steps, "saved_plan", lambda: {"cluster": "c", "head": "127.0.0.1"})
    monkeypatch.setattr(steps, "cluster_address", lambda: "the address")
    monkeypatch.setattr(steps.processes, "is_running", lambda name, cluster: name == "raylet")
    with socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        monkeypatch.setattr(node, "GCS_PORT", head.getsockname()[1])
        assert steps._live_cluster() is None
        head.listen()
        assert steps._live_cluster() == "the address"


@pytest.mark.parametrize("ours", [True, False])
def test_down_ends_a_hung_step_and_no_other_program(tmp_path, monkeypatch, ours):
    for name, value in (("ROOT", tmp_path / ".tpu-ray"), ("_LOCK", tmp_path / ".tpu-ray/lock"), ("_PATIENCE_S", 0.2)):
        monkeypatch.setattr(lock, name, value)
    command = [sys.executable, "-c", HOLD_THE_LOCK, ".tpu-ray.zip" if ours else "other"]
    with subprocess.Popen(command, env={**os.environ, "HOME": str(tmp_path)}, stdout=subprocess.PIPE) as holder:
        child = psutil.Process(int(holder.stdout.readline()))
        with pytest.raises(StepError, match="still at work"), lock.locked(end_holder=not ours):
            pass
        assert holder.poll() is None
        if not ours:
            child.kill()
            return
        monkeypatch.setattr(lock, "_PATIENCE_S", 30)
        with lock.locked(end_holder=True):
            assert holder.wait(30) == -9
        wait_until(lambda: not child.is_running() or child.status() == "zombie", what="the step's child to end")


def test_gclouds_second_try_at_a_step_answers_too(tmp_path):
    def attempt(word):
        command = Gcloud("p", "z", None, 1).commands(Step((word,), sends_payload=True))[1][-1].partition("=")[2]
        env = {"HOME": str(tmp_path), "SSH_CONNECTION": "a 1 b 22", "PATH": os.environ["PATH"]}
        output = subprocess.check_output(["sh", "-c", command], env=env, text=True)
        return json.loads(output.partition(steps.REPLY_MARK)[2])

    (tmp_path / ".tpu-ray.zip").write_bytes(bytes(Payload()))
    # With no plan to install, it only moves the payload.
    assert "decided.json" in attempt("install")["failure"]["evidence"]
    assert "decided.json" in attempt("install")["failure"]["evidence"]
    assert attempt("down") == {"changed": False, "reached_at": "b"}
    assert list(tmp_path.iterdir()) == []
    assert attempt("down") == {"changed": True, "reached_at": "b"}


def test_after_a_failed_copy_the_worker_is_named_and_nothing_is_run(tmp_path, monkeypatch):
    calls = install_gcloud(tmp_path, tpu_node("my-pod", ["10.77.0.1", "10.77.0.11"]))
    failure = 'case "$*" in *.11:*) echo "ssh: connect to host 10.77.0.11 port 22" >&2; exit 1; esac'
    (tmp_path / "scp").write_text(f"#!/bin/sh\n{failure}")
    (tmp_path / "scp").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GangError, match=r"host_missing: worker 1 \(10.77.0.11\): no answer"):
        take_down(Gcloud("my-pod", "z", None, 30), print)
    assert [call[3] for call in calls()] == ["describe", "scp"]
    assert "--scp-flag=-oConnectTimeout=20" in calls()[1]
