"""Commands on a machine that has TPU chips and no Ray."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.pod.pods import is_running
from tests.standins.metadata import fake_metadata, gce_values
from tests.waiting import wait_until
from tpu_ray.emulator.hardware import install_chips
from tpu_ray.slices.inventory import EMULATED_LABEL
from tpu_ray.slices.shape import resolve_slice


@pytest.fixture
def tpu_vm(tmp_path):
    """Makes this machine a worker of a slice, and gives a command's variables."""
    with fake_metadata() as server:

        def become(name, worker_id):
            install_chips(tmp_path / "root", resolve_slice(name))
            for key, value in gce_values(resolve_slice(name), worker_id).items():
                server.set(key, value)
            labels = json.dumps({EMULATED_LABEL: "true"})
            return {**server.env, "TPU_RAY_HOST_ROOT": str(tmp_path / "root"), "RAY_OVERRIDE_LABELS": labels}

        yield become


def test_on_a_pod_the_main_command_says_how_to_bring_ray_up(user, tpu_vm):
    run = user.pipeline("+slice=v4-32", "pipeline=check", env=tpu_vm("v4-32", 2)).finish(1)
    assert "this is worker 2 of 4" in run.stderr
    assert "tpu-ray up my-pod --zone us-central2-b" in run.stderr


def test_on_a_single_host_ray_is_started_and_only_that_ray_is_stopped(user, tpu_vm, tmp_path):
    (tmp_path / "raylet").symlink_to(sys.executable)
    script = "import os, time; print('home', os.environ['HOME'], flush=True)\n"
    script += f"while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.05)"
    with subprocess.Popen([tmp_path / "raylet", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as other:
        run = user.exec("v4-8", "auto", "-c", script, env=tpu_vm("v4-8", 0) | {"HOME": str(tmp_path)})
        run.wait_for(lambda: f"home {tmp_path}" in run.stdout)
        started = psutil.Process(run.process.pid).children(recursive=True)
        assert "gcs_server" in [process.name() for process in started if process.is_running()]
        (tmp_path / "go").touch()
        assert "starting one on this v4-8" in run.finish().output
        wait_until(lambda: not any(is_running(process.pid) for process in started))
        assert other.poll() is None
