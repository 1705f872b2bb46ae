"""Unmodified torch_xla scripts under `tpu-ray exec`."""

import re
from pathlib import Path

import pytest

from tests.pod.pods import is_running
from tests.standins.pythons import python_with_only
from tests.waiting import wait_until

SCRIPTS = Path(__file__).parent / "torch_scripts"
ONE_LINER = "import torch_xla.core.xla_model as xm; print(xm.get_xla_supported_devices({}))"
FIRST_SCRIPT = """
import torch, torch_xla.core.xla_model as xm
for device in xm.get_xla_supported_devices():
    tensor = torch.randn(2, 2, device=device)
    print(xm.get_memory_info(device))
"""
SAVES = """
import os, signal, threading, torch_xla.runtime as xr
stopped = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopped.set())
os.write(1, b"ready %d\\n" % xr.global_ordinal())
stopped.wait()
open(f"{xr.global_ordinal()}.pt", "w").close()
"""


def hosts_that_printed(command, text):
    """Equal lines are folded only if they come at about the same time."""
    marks = re.findall(rf"^\[hosts? ([^]]+)\] {re.escape(text)}$", command.stdout, re.MULTILINE)
    spans = re.findall(r"(\d+)(?:-(\d+))?", " ".join(marks))
    return sorted(rank for first, last in spans for rank in range(int(first), int(last or first) + 1))


def warnings_of(command):
    return [event["diagnosis"] for event in command.events("warning")]


def reported_weights(command):
    return [(event["step"], event["metrics"]["train/weight"]) for event in command.events("step")]


def test_the_one_liner_prints_the_devices_of_every_host(user, v4_32):
    command = user.exec("v4-32", v4_32, "--framework", "torch_xla", "-c", ONE_LINER.format("")).finish()
    assert hosts_that_printed(command, "['xla:0', 'xla:1', 'xla:2', 'xla:3']") == [0, 1, 2, 3]
    assert "torch_xla hosts are not linked" in command.output


@pytest.mark.parametrize(
    ("code", "fix"),
    [(ONE_LINER.format('"TPU"'), "with no argument"), (FIRST_SCRIPT, "tpu_ray.device_memory()")],
    ids=["device kind", "get_memory_info"],
)
def test_a_call_that_cannot_work_gets_its_replacement(user, v4_8, code, fix):
    command = user.exec("v4-8", v4_8, "-c", code).finish(1)
    assert command.summary["diagnosis"]["cause"] == "unsupported_call"
    assert fix in command.summary["diagnosis"]["fix"]
    assert "not linked" not in command.output


def test_a_plain_script_is_told_once_that_each_host_trains_alone(user, two_v4_16):
    command = user.exec("v4-16", two_v4_16, SCRIPTS / "styles.py", "plain").finish()
    for line in ("untouched True", "used [4000, 8000, 12000, 16000]", "weight -3.0"):
        assert hosts_that_printed(command, line) == [0, 1]
    [warning] = warnings_of(command)
    assert (warning["cause"], warning["hosts"]) == ("hosts_independent", [0, 1])
    assert "xr.use_spmd()" in command.stderr


def test_an_spmd_script_chooses_its_own_mode(user, two_v4_16):
    command = user.exec("v4-16", two_v4_16, SCRIPTS / "styles.py", "spmd").finish()
    for line in ("untouched True", "used [1024, 1024, 1024, 1024]", "weight -1534.5 jax False"):
        assert hosts_that_printed(command, line) == [0, 1]
    assert warnings_of(command) == []


def test_launched_children_are_part_of_the_host_in_a_python_without_tpu_ray(user, two_v4_16, tmp_path):
    python = python_with_only(tmp_path / "env", "torch", "torch_xla")
    command = user.exec("v4-16", two_v4_16, "--python", python, SCRIPTS / "styles.py", "launch").finish()
    for rank in range(2):
        for ordinal in range(4 - 4 * rank, 8 - 4 * rank):  # Process 0 is the last host.
            assert f"rank {rank} ordinal {ordinal}: weight -10.5, 14, {list(range(8))}, 4 readings" in command.stdout
    assert reported_weights(command) == [(1, -3.5), (2, -7.0), (3, -10.5)]
    assert warnings_of(command) == []


def test_replicas_that_train_apart_are_told_and_one_that_saves_alone_is_named(user, two_v4_16):
    command = user.exec("v4-16", two_v4_16, SCRIPTS / "styles.py", "mistakes").finish(1)
    [warning], diagnosis = warnings_of(command), command.summary["diagnosis"]
    assert (warning["cause"], "xm.optimizer_step" in warning["fix"]) == ("hosts_independent", True)
    assert (diagnosis["cause"], diagnosis["hosts"]) == ("program_mismatch", [0])
    assert re.match(r"replica 5 .* at styles.py:\d+", diagnosis["summary"])


@pytest.mark.parametrize(
    "words", [[SCRIPTS / "styles.py", "until stopped"], ["--launch", "-c", SAVES]], ids=["own launch", "ours"]
)
def test_launched_children_get_their_time_to_save(user, two_v4_16, words):
    command = user.exec("v4-16", two_v4_16, *words)
    command.wait_for(lambda: command.stdout.count("] ready") == 8)
    command.process.terminate()
    assert "has not ended" not in command.finish(130).output
    assert sorted(int(path.stem) for path in command.folder.glob("files/*/*.pt")) == list(range(8))


def test_a_script_of_accelerate_alone_is_told_to_launch(user, two_v4_16):
    command = user.exec("v4-16", two_v4_16, SCRIPTS / "hugging_face.py").finish(1)
    assert "Running with torch_xla, since the script imports torch" in command.stderr
    assert "--launch" in command.summary["diagnosis"]["fix"]


def test_accelerate_and_trainer_train_one_model_on_the_whole_slice(user, two_v4_16):
    command = user.exec("v4-16", two_v4_16, "--launch", SCRIPTS / "hugging_face.py").finish()
    # One step of size 1 takes the mean of the rows, 0 to 15, off the weight.
    for name in ("accelerate", "trainer"):
        weights = re.findall(rf"{name} (\d) of 8: (\S+)", command.stdout)
        assert sorted(weights) == [(str(replica), "-7.5") for replica in range(8)]
    assert warnings_of(command) == []


@pytest.mark.parametrize(
    ("how", "cause", "evidence"), [("raise", "user_error", "a bad batch"), ("die", "host_crashed", "BrokenProcessPool")]
)
def test_a_failed_child_is_diagnosed_and_all_children_end(user, two_v4_16, tmp_path, how, cause, evidence):
    command = user.exec("v4-16", two_v4_16, SCRIPTS / "one_child_fails.py", how, tmp_path).finish(1)
    diagnosis = command.summary["diagnosis"]
    assert (diagnosis["cause"], diagnosis["hosts"]) == (cause, [1])
    assert evidence in diagnosis["evidence"]
    children = [int(path.name) for path in tmp_path.iterdir()]
    assert len(children) == 2
    wait_until(lambda: not any(map(is_running, children)))


def test_a_missing_framework_gives_the_install_command(user, two_v4_16, tmp_path):
    python = python_with_only(tmp_path / "env")
    command = user.exec("v4-16", two_v4_16, "--python", python, "-c", "import torch_xla").finish(1)
    assert command.summary["diagnosis"]["cause"] == "bad_environment"
    assert f"{python} -m pip install" in command.output
    assert "[torch]" in command.output
    assert "Traceback" not in command.output
