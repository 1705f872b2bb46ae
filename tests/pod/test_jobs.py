"""tpu-ray submit, jobs, logs and cancel, on a pod that `tpu-ray emulate` keeps up."""

import json
import re
import shutil
import signal

import pytest

from tests.pod.commands import TEST_WORKLOADS
from tests.pod.test_exec import script
from tests.waiting import wait_until
from tpu_ray.cluster.local import registry

SAVES_SLOWLY = """
    import os, signal, sys, time, tpu_ray
    def save(*_):
        time.sleep(4)  # Longer than Ray would allow.
        open(os.path.join(sys.argv[1], f"saved{tpu_ray.current_host().rank}"), "w").write(os.environ["HF_TOKEN"])
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    tpu_ray.report(7, loss=1)
    print("up", os.getpid())
    time.sleep(999)
"""


@pytest.fixture
def pod_folder(user):
    owner = user.tpu_ray("emulate", "v4-16")
    address = owner.wait_for(lambda: re.search(r"is up at (\S+),", owner.stdout))[1]
    yield registry.pods()[address]
    owner.process.send_signal(signal.SIGINT)
    owner.finish(130)


def test_a_job_waits_for_the_slice_until_the_one_before_it_has_saved(user, pod_folder, tmp_path):
    def run(*words, expected=0):
        return user.tpu_ray(*words, cwd=project).finish(expected)

    def submit(*words):
        return re.search(r"Submitted (\S+)", run("submit", *words).stdout)[1]

    project = shutil.copytree(TEST_WORKLOADS, user.folder / "my project")
    script(user, SAVES_SLOWLY, "my project/hold.py")
    first = submit("--slice", "v4-16", "--env", "HF_TOKEN=hushed", "--", "hold.py", tmp_path)
    following = user.tpu_ray("logs", "--follow")
    following.wait_for(lambda: following.stdout.count("] up") == 2)
    wait_until(lambda: re.search(r"busy .* run \S+ at step 7", run("status").stdout))

    job = ("--config-dir", ".", "workload=quirky", "+slice=v4-16", f"hydra.run.dir={tmp_path}/run")
    assert "no key train.step" in run("submit", *job, "train.step=4", expected=2).stderr
    second = submit(*job, "train.steps=4")
    wait_until(lambda: [job["state"] for job in run("jobs", "--json").json["jobs"]] == ["running", "waiting"])
    wait_until(lambda: re.search(r"Waiting for a v4-16 \(\d+ s\)", run("logs", second).stdout))

    assert f"{first} has stopped" in run("cancel", first).stdout
    assert [path.read_text() for path in tmp_path.glob("saved?")] == ["hushed"] * 2
    assert "180 s to save" in following.finish(130).stdout
    assert f"{second} has succeeded" in run("logs", "--follow", second).stdout
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == 4
    assert "has no job absent" in run("cancel", "absent", expected=2).stderr
    assert "hushed" not in following.output + run("jobs").stdout
    logs = [path for path in pod_folder.glob("session_latest/logs/**/*") if path.is_file()]
    assert logs
    assert [path.name for path in logs if b"hushed" in path.read_bytes()] == []
