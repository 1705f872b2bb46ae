"""Drivers that start, race, end and die, on a cluster with two slices."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import ray

import tpu_ray
from tests.failures import failure_of
from tests.pod.pods import is_running, live_placement_groups
from tests.unit.test_actor import LAUNCH, call, returned
from tests.waiting import wait_until
from tpu_ray.cluster.local import registry
from tpu_ray.cluster.survey import survey
from tpu_ray.deploy.connect import joined
from tpu_ray.host.actor import HostActor


@pytest.fixture(scope="module", autouse=True)
def connection(two_v4_16):
    with joined(two_v4_16):
        yield


@pytest.fixture
def driver(user, two_v4_16):
    variables = registry.client_variables(registry.pods()[two_v4_16], two_v4_16)

    def start(code, **options):
        (user.folder / "main.py").write_text("import os, sys, time, ray, tpu_ray\n" + textwrap.dedent(code))
        return user.python("main.py", env={name: value for name, value in variables.items() if value}, **options)

    yield start
    user.end_commands()
    wait_until(lambda: all(live.state == "free" for live in survey()))


def test_local_modules_and_the_jobs_runtime_env_reach_hosts_and_only_runtimes_start_a_backend(driver, user):
    (user.folder / "mine").mkdir()
    (user.folder / "mine/__init__.py").write_text("")
    (user.folder / "mine/shapes.py").write_text("def where():\n    return __file__\n")
    (user.folder / "late.py").write_text("VALUE = 7\n")
    driver("""
        import numpy as np, psutil
        from mine import shapes

        ray.init(runtime_env={"env_vars": {"FROM_JOB": "yes", "JAX_ENABLE_X64": "1"}})

        @ray.remote
        def make_array():
            import jax.numpy as jnp
            return jnp.arange(3)

        def work(given):
            import jax, late
            assert "ray" not in sys.modules
            return {"array": jax.numpy.asarray(given) * late.VALUE, "more": (jax.random.key(1), jax.devices()[0])}

        with tpu_ray.reserve("v4-16") as gang:
            assert all(not path.startswith(os.getcwd()) for path in gang.run(shapes.where))
            found = gang.run(lambda: (os.environ["FROM_JOB"], sys.modules["jax"].config.jax_enable_x64))
            assert found == [("yes", True)] * 2
            result = gang.run(work, make_array.remote())[1]
            assert type(result["array"]) is np.ndarray and result["array"].tolist() == [0, 7, 14]
            assert "jax" not in sys.modules
            for pid in gang.run(os.getpid):
                actor = psutil.Process(pid).parent().parent()
                assert "HostActor" in actor.cmdline()[0]
                assert not [found.path for found in actor.memory_maps() if "jaxlib" in found.path]
    """).finish()


HOLD = """
    ray.init()
    with tpu_ray.reserve("v4-16", framework=None) as gang:
        print("pids", *gang.run(os.getpid), *gang.run(lambda: __import__("subprocess").Popen(["sleep", "999"]).pid))
        print("slice", *gang.run(lambda: os.environ["TPU_NAME"]), flush=True)
        ending = sys.stdin.readline()
        try:
            print("calling", flush=True)
            gang.run(eval, ending)
        except KeyboardInterrupt:
            sys.exit(130)
"""


def said(command, word):
    lines = command.wait_for(lambda: [line for line in command.stdout.splitlines() if line.startswith(word)])
    return lines[0].split()[1:]


def tell(command, ending):
    command.process.stdin.write(f"{ending}\n".encode())
    command.process.stdin.close()


@pytest.mark.parametrize(
    ("ending", "signal_number", "code"),
    [
        ("1", None, 0),
        ("1/0", None, 1),
        ("sum(range(10**15))", signal.SIGINT, 130),
        ("sum(range(10**15))", signal.SIGKILL, -9),
    ],
    ids=["success", "failure", "ctrl-c", "kill -9"],
)
def test_nothing_is_left_behind(driver, ending, signal_number, code):
    command = driver(HOLD, stdin=subprocess.PIPE)
    pids = list(map(int, said(command, "pids")))
    assert all(map(is_running, pids))
    tell(command, ending)
    if signal_number:
        said(command, "calling")
        command.process.send_signal(signal_number)
    command.finish(code)
    wait_until(lambda: not any(map(is_running, pids)) and not live_placement_groups())
    with tpu_ray.reserve("v4-16", framework=None, num_slices=2) as gang:
        assert gang.num_hosts == 4


def test_racing_drivers_get_a_slice_each_and_a_third_waits(driver):
    racers = [driver(HOLD, stdin=subprocess.PIPE) for _ in range(3)]
    wait_until(lambda: sum("slice " in racer.stdout for racer in racers) == 2)
    first, second, third = sorted(racers, key=lambda racer: "slice " not in racer.stdout)
    assert len({*said(first, "slice")}) == len({*said(second, "slice")}) == 1
    assert said(first, "slice") != said(second, "slice")
    third.wait_for(lambda: "Waiting for a v4-16" in third.stderr and "is busy: held by tpu_ray" in third.stderr)
    tell(first, "1")
    assert said(third, "slice") == said(first, "slice")


def test_a_slice_whose_head_or_chips_another_library_holds_is_left_alone():
    group = ray.util.placement_group([{"TPU-v4-16-head": 1}], name="someone's trainer")
    try:
        assert group.wait(30)
        [taken] = wait_until(lambda: [live for live in survey() if live.state == "busy"])
        assert "someone's trainer" in taken.holders[0]
        with tpu_ray.reserve("v4-16", framework=None) as gang:
            assert taken.name not in gang.run(lambda: os.environ["TPU_NAME"])
    finally:
        ray.util.remove_placement_group(group)


def test_every_driver_joins_at_the_head_so_that_it_outlives_any_host(driver, two_v4_16):
    [head] = [node["NodeID"] for node in ray.nodes() if "node:__internal_head__" in node["Resources"]]
    code = f"""
        from tpu_ray.cluster.connection import connected
        for _ in range(5):
            with connected({two_v4_16!r}):
                print(ray.get_runtime_context().get_node_id())
    """
    assert driver(code).finish().stdout.split() == [head] * 5


def test_two_slices_are_one_gang():
    with tpu_ray.reserve("v4-16", num_slices=2, framework=None) as gang:
        found = gang.run(
            lambda: (tpu_ray.current_host(), os.environ["MEGASCALE_SLICE_ID"], os.environ["TPU_WORKER_ID"])
        )
    assert [(host.slice_index, host.worker_id) for host, _, _ in found] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [(int(index), int(worker)) for _, index, worker in found] == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_fewer_devices_than_the_slice_has_is_an_error():
    found = failure_of(tpu_ray.reserve, "v4-16", env={"JAX_NUM_CPU_DEVICES": "2"})
    assert (found.cause, found.hosts) == ("topology_unavailable", [0, 1])
    assert "2 local devices came up, not 4" in found.summary
    assert not live_placement_groups()


def test_init_that_never_completes_names_the_host_that_did_not_arrive(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if os.environ['TPU_WORKER_ID'] == '0' and any('boot.py' in word for word in sys.orig_argv):\n"
        "    time.sleep(999)\n"
    )
    found = failure_of(tpu_ray.reserve, "v4-16", env={"PYTHONPATH": str(tmp_path)}, timeouts={"init_s": 12})
    assert (found.cause, found.hosts) == ("host_missing", [0])


def test_a_runtime_killed_for_host_memory_is_told_from_a_crash():
    groups = "/sys/fs/cgroup/memory"
    group = f"{groups}/tpu-ray-test-{os.getpid()}"
    try:
        os.mkdir(group)
    except OSError as error:
        pytest.skip(f"needs to make a version 1 memory cgroup: {error}")

    def outgrow():
        """Host 1 is in a container of its own."""
        if tpu_ray.current_host().rank == 1:
            actor = psutil.Process().parent().ppid()
            for name, value in (
                ("memory.limit_in_bytes", 2**29),
                ("cgroup.procs", actor),
                ("cgroup.procs", os.getpid()),
            ):
                with open(f"{group}/{name}", "w") as file:
                    file.write(str(value))
            return len(b"x" * 2**30)
        return None

    bystander = HostActor("in another container", None, {}, {})
    try:
        bystander.start(1, LAUNCH, [])
        pid = returned(call(bystander, 0, os.getpid))
        with tpu_ray.reserve("v4-16", framework=None) as gang:
            found = failure_of(gang.run, outgrow)
        os.kill(pid, signal.SIGKILL)
        assert not wait_until(lambda: bystander._buffer.exited).out_of_memory
    finally:
        bystander.close()
        wait_until(lambda: not Path(group, "cgroup.procs").read_text())
        os.rmdir(group)
    assert (found.cause, found.hosts) == ("host_memory_exhausted", [1])


def test_a_missing_python_gives_a_diagnosis():
    assert failure_of(tpu_ray.reserve, "v4-16", python=f"{sys.executable}-absent").cause == "bad_environment"
