"""The emulator stays on this machine, and leaves it as it was."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import tpu_ray
from tests.pod.commands import TEST_WORKLOADS
from tests.pod.pods import is_running
from tests.waiting import wait_until
from tpu_ray.cluster.local import registry
from tpu_ray.cluster.survey import survey

TRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind", "-e", "signal=none"]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace, to see every connection")
def test_the_main_job_connects_to_nothing_outside_and_leaves_home_and_ray_alone(user):
    home, trace = user.folder / "home", user.folder / "trace"
    home.mkdir()
    users_ray = Path("/tmp/ray")
    before = sorted(users_ray.glob("*"))
    # None of the settings that the tests make for themselves.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_CACHE_HOME": user.env["XDG_CACHE_HOME"]}
    job = ["--config-dir", TEST_WORKLOADS, "workload=quirky", "+slice=v4-16", "cluster=emulate", "train.steps=4"]
    tracing = [*TRACE, "-o", trace]
    done = subprocess.run(
        [*tracing, sys.executable, "-m", "pipelines.run", *job], cwd=user.folder, env=env, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    dashboard_port = int(re.search(rb"Dashboard: http://127.0.0.1:(\d+)", done.stdout)[1])

    pattern = r'(connect|bind)\(.*?sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    calls = {
        (call, int(port), ipaddress.ip_address(text)) for call, port, text in re.findall(pattern, trace.read_text())
    }
    # The trace reaches down to the processes that Ray starts.
    assert ("bind", dashboard_port, ipaddress.ip_address("127.0.0.1")) in calls
    assert any(call == "connect" for call, _, _ in calls)
    outside = {call for call in calls if not (getattr(call[2], "ipv4_mapped", None) or call[2]).is_loopback}
    # Binding to any address and port 0 only picks a port number. Port 53 would be a name looked up.
    assert not {call for call in outside if call[:2] != ("bind", 0)}
    assert not {call for call in calls if call[1] == 53}
    assert not list(home.iterdir())
    assert sorted(users_ray.glob("*")) == before


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "kill -9"])
def test_a_pod_that_is_kept_up_serves_other_commands_and_goes_with_its_owner(user, number, code):
    owner = user.tpu_ray("emulate", "v5e-4")
    address = owner.wait_for(lambda: re.search(r"is up at (\S+),", owner.stdout))[1]
    folder = registry.pods()[address]
    if number == signal.SIGINT:
        [live] = user.tpu_ray("status", "--json").finish().json["slices"]
        assert (live["type"], live["state"], live["emulated"]) == ("v5e-4", "free", True)
        stranger = user.python(
            "-c", f"import ray; ray.init({address!r})", env={"RAY_AUTH_TOKEN": "0" * 64} | registry.CONFINED_TO_LOOPBACK
        )
        assert "token" in stranger.finish(1).stderr
    processes = psutil.Process(owner.process.pid).children(recursive=True)
    assert any(process.name() == "raylet" for process in processes)
    owner.process.send_signal(number)
    owner.finish(code)
    wait_until(lambda: not any(is_running(process.pid) for process in processes) and not folder.exists())


def test_a_host_that_does_not_start_gets_a_second_try(tmp_path):
    failed = tmp_path / "failed"
    die_once = f"import os\nif not os.path.exists('{failed}'):\n    os.mkdir('{failed}')\n    os._exit(1)"
    (tmp_path / "sitecustomize.py").write_text(die_once)
    with tpu_ray.emulate("v4-8", host_env={0: {"PYTHONPATH": str(tmp_path)}}, dashboard=False):
        assert [live.state for live in survey()] == ["free"]
    assert failed.exists()
