import errno
import getpass
import os
import shutil
import subprocess
import sys
import threading
import venv
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.standins.hosts import install_package
from tests.standins.metadata import fake_metadata, gce_values
from tpu_ray.core.errors import Cause, Severity, first_error
from tpu_ray.diagnosis.checks import run_checks, stale_variables, variables_table
from tpu_ray.diagnosis.facts import Source, Variable
from tpu_ray.emulator.hardware import host_variables, install_chips
from tpu_ray.host.probes import chips
from tpu_ray.host.probes.gather import gather_facts
from tpu_ray.host.probes.packages import inspect_python
from tpu_ray.slices.identity import is_listed
from tpu_ray.slices.shape import resolve_slice

ONE_HOST = resolve_slice("v6e-4")


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Turns this process into one host of a slice, and returns the host's root."""

    def become(shape, rank=0, env=None):
        root = tmp_path / f"host{rank}"
        install_chips(root, shape)
        for name in [*filter(is_listed, os.environ), "GCE_METADATA_IP"]:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("TPU_RAY_HOST_ROOT", str(root))
        for name, value in (host_variables(shape, "pod", rank) if env is None else env).items():
            monkeypatch.setenv(name, value)
        return root

    return become


def gather(rank=0, **changes):
    defaults = {"user_env": {}, "python": None, "advertised_tpus": 4, "driver_pid": None}
    return gather_facts(rank, "127.0.0.1", **defaults | changes)


def check(facts, shape=ONE_HOST, framework="jax"):
    return run_checks(facts, shape, framework=framework, num_slices=1, emulated=True, skip=())


@contextmanager
def holding(path, *arguments):
    with path.open() as device:
        command = [sys.executable, "-c", "input()", *arguments]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[device.fileno()])
    with process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "count", "files", "first"),
    [
        ("v2-8", 4, 4, "accel0"),
        ("v3-32", 4, 4, "accel0"),
        ("v4-32", 4, 4, "accel0"),
        ("v5e-1", 1, 1, "vfio/1"),
        ("v5p-16", 4, 4, "vfio/1"),
        ("v6e-8", 8, 8, "vfio/1"),
        ("tpu7x-2", 1, 2, "vfio/1"),
        ("tpu7x-16", 4, 8, "vfio/1"),
    ],
)
def test_each_generation_is_counted_and_passes(become, name, count, files, first):
    shape = resolve_slice(name)
    root = become(shape)
    assert (chips.count_chips(), len(chips.device_files())) == (count, files)
    assert chips.device_files()[0] == root / "dev" / first
    assert check([gather(advertised_tpus=count)], shape) == []


def test_other_devices_are_not_chips(become):
    root = become(ONE_HOST)
    (root / "dev/accel").mkdir()
    (root / "dev/accel/accel0").touch()
    (root / "dev/vfio/0").touch()
    assert [path.name for path in chips.device_files()] == ["1", "2", "3", "4"]


def test_a_sandbox_that_hides_iommu_groups_still_has_its_files(become):
    shutil.rmtree(become(ONE_HOST) / "sys/kernel")
    assert len(chips.device_files()) == 4


def test_chips_without_device_files_mean_a_wrong_image(become):
    shutil.rmtree(become(ONE_HOST) / "dev")
    [finding] = check([gather()])
    assert (finding.cause, finding.hosts, finding.check) == (Cause.NO_TPU_DRIVER, [0], "device_files")


def test_a_holder_is_named_on_its_own_host_and_left_alive(become):
    shape = resolve_slice("v4-16")
    become(shape, 1)
    with holding(chips.device_files()[2], "--api-key", "hunter2", "--steps=5") as process:
        held = gather(1)
        become(shape, 0)
        [finding] = check([gather(0), held], shape)
        assert process.poll() is None
    assert (finding.cause, finding.hosts) == (Cause.DEVICE_BUSY, [1])
    assert f"accel2 is held by pid {process.pid} of {getpass.getuser()}" in finding.evidence
    assert finding.evidence.endswith("--api-key *** --steps=5")
    assert f"`kill {process.pid}`" in finding.fix


def test_the_driver_is_told_when_it_is_the_holder(become):
    become(ONE_HOST)
    with chips.device_files()[0].open():
        [finding] = check([gather(driver_pid=os.getpid())])
    assert "your driver" in finding.summary
    assert "kill" not in finding.fix


def test_waiting_for_release_ends_when_the_holder_does(become):
    become(ONE_HOST)
    with holding(chips.device_files()[0]) as process:
        assert [holder.pid for holder in chips.wait_for_release(0)] == [process.pid]
        threading.Timer(0.1, process.kill).start()
        assert chips.wait_for_release(60) == []


def test_a_group_that_the_kernel_has_not_freed_is_waited_for(become, monkeypatch):
    become(ONE_HOST)
    group, real_open, refusals = chips.device_files()[1], os.open, [errno.EBUSY] * 3

    def vfio_open(path, *arguments, **options):
        if path == group and refusals:
            raise OSError(refusals.pop(), "Device or resource busy")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", vfio_open)
    assert [(holder.pid, holder.device) for holder in chips.wait_for_release(0)] == [(None, str(group))]
    assert chips.wait_for_release(60) == []
    assert not refusals


def test_an_open_that_blocks_is_given_up_and_only_the_wait_opens_anything(become):
    become(ONE_HOST)
    group = chips.device_files()[0]
    group.unlink()
    os.mkfifo(group)
    assert gather().holders == ()
    assert [holder.device for holder in chips.wait_for_release(0)] == [str(group)]
    os.close(os.open(group, os.O_WRONLY | os.O_NONBLOCK))


@pytest.mark.parametrize(
    "arguments",
    [
        ["--token=hunter2"],
        ["--redis-password", "hunter2"],
        ["--password", "two words hunter2"],
        ["wandb.api_key=hunter2"],
        ["-c", "HF_TOKEN=hunter2 python train.py"],
        ["-c", "login(token='hunter2')"],
        ["train --password hunter2"],
        ['{"password": "hunter2"}'],
        ['{"user":"me","password":"hunter2"}'],
        ["-H", "Authorization: Bearer hunter2"],
        ["postgresql://me:hunter2@db/runs"],
        ["hf_aBcDeFhunter2GhIjKlMnOp"],
        ["3f2a9c1e-hunter2-4b7d-9e10-5c6d7e8f9a0b"],
    ],
)
def test_secrets_in_a_command_are_dropped(arguments):
    command = chips.safe_command(["python", *arguments])
    assert command.startswith("python ")
    assert "hunter2" not in command


def test_an_ordinary_command_is_kept():
    arguments = ["/usr/bin/python3.11", "train_tokenizer.py", "--max-tokens=4096", "--out", "/data/my_long_experiment"]
    assert chips.safe_command(arguments) == " ".join(arguments)


@given(st.lists(st.text(max_size=300), max_size=8))
def test_any_command_becomes_one_short_line(arguments):
    command = chips.safe_command(arguments)
    assert len(command) <= 163
    assert not {"\n", "\x1b"} & set(command)


def test_versions_are_those_on_the_runtimes_path(become, tmp_path):
    shape = resolve_slice("v4-32")
    install_package(tmp_path / "old", "jax", "0.4.30", ["jaxlib<=0.4.30,>=0.4.27", "numpy"])
    facts = []
    for rank in range(4):
        become(shape, rank)
        facts.append(gather(rank, user_env={"PYTHONPATH": str(tmp_path / "old")} if rank == 2 else {}))
    assert facts[2].python.packages["jax"].pins == ("jaxlib<=0.4.30,>=0.4.27",)
    found = [(f.cause, f.check, f.severity, f.hosts) for f in check(facts, shape)]
    assert found == [
        (Cause.VERSION_MISMATCH, "versions", Severity.ERROR, [2]),
        (Cause.VERSION_MISMATCH, "pins", Severity.WARNING, [2]),
    ]


def test_a_broken_install_does_not_hide_the_real_one(tmp_path):
    (tmp_path / "jax-0.0.1.dist-info").mkdir()
    found = inspect_python(sys.executable, {"PYTHONPATH": str(tmp_path)})
    assert found.packages["jax"] == inspect_python(sys.executable, {}).packages["jax"]


def test_another_python_without_the_framework(become, tmp_path):
    become(ONE_HOST)
    venv.create(tmp_path / "bare", symlinks=True)
    facts = [gather(python=str(tmp_path / "bare/bin/python"), user_env={"PYTHONPATH": ""})]
    finding = first_error(check(facts, framework="torch_xla"))
    assert "lacks torch and torch_xla" in finding.summary
    assert 'bare/bin/python -m pip install ".[torch]"' in finding.fix


@pytest.mark.parametrize("python", ["/no/such/python", "/", "/bin/true", "/bin/false", "a\0b"])
def test_an_unusable_python_is_a_finding(become, python):
    become(ONE_HOST)
    [finding] = check([gather(python=python)])
    assert (finding.cause, finding.severity, finding.check) == (Cause.BAD_ENVIRONMENT, Severity.ERROR, "packages")


def test_a_python_that_hangs_is_given_up(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import signal; signal.pause()")
    assert inspect_python(sys.executable, {"PYTHONPATH": str(tmp_path)}, timeout_s=0.1).timed_out


@pytest.mark.parametrize("old_endpoints", [True, False])
def test_a_gce_host_takes_its_identity_from_metadata(become, old_endpoints):
    shape, facts = resolve_slice("v4-16"), []
    for rank in range(2):
        with fake_metadata(gce_values(shape, rank, ["10.0.0.1", "10.0.0.2"], old_endpoints)) as server:
            become(shape, rank, server.env)
            facts.append(gather(rank))
    assert facts[1].variables["TPU_WORKER_ID"] == Variable("1", Source.METADATA)
    assert facts[1].variables["TPU_WORKER_HOSTNAMES"] == Variable("10.0.0.1,10.0.0.2", Source.METADATA)
    assert facts[1].value("TPU_HOST_BOUNDS") == "1,1,2"
    assert check(facts, shape) == []


def test_sources_are_told_apart_and_only_listed_variables_are_kept(become):
    shape = resolve_slice("v4-16")
    with fake_metadata(gce_values(shape, 0)) as server:
        env = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_NAME": "a", "JAX_PLATFORMS": "cpu", "MEGASCALE_AUTH_TOKEN": "hunter2"}
        become(shape, 0, server.env | env)
        facts = gather(user_env={"TPU_NAME": "b", "TPU_SECRET": "hunter2"})
    sources = [facts.variables[name].source for name in ("TPU_NAME", "TPU_HOST_BOUNDS", "TPU_TOPOLOGY")]
    assert sources == [Source.USER, Source.ENVIRONMENT, Source.METADATA]
    assert "JAX_PLATFORMS" not in facts.variables
    assert "hunter2" not in repr(facts) + variables_table([facts])
    assert stale_variables(facts, shape, 1) == ["TPU_HOST_BOUNDS"]


def test_failing_metadata_only_warns(become):
    with fake_metadata({"tpu-env": 503}) as server:
        become(ONE_HOST, 0, server.env)
        [finding] = check([gather()])
    assert finding.severity is Severity.WARNING
    assert "503" in finding.evidence


def test_probes_import_neither_ray_nor_a_framework():
    program = "import sys; from tpu_ray.host.probes import gather, network, preemption; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"ray", "jax", "torch", "numpy"} & set(modules.split())
