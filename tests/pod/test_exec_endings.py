"""Scripts that would hang, and scripts that are told to stop."""

import re
import signal
import textwrap

import pytest

import tpu_ray
from tests.pod.pods import evict
from tests.pod.test_exec import diagnosed, script
from tests.standins.metadata import fake_metadata
from tpu_ray.cluster.survey import survey

JAX = """
import os, sys, time, jax, numpy as np, tpu_ray
rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
def spread(): return jax.make_array_from_process_local_data(rows, np.ones(jax.local_device_count()))
def step(): return float(jax.jit(lambda own: own.sum())(spread()))
step()
"""
SOON = ("--timeout", "collective_s=4")


def jax_script(user, body):
    return script(user, JAX + textwrap.dedent(body))


def test_a_host_that_leaves_the_loop_early_is_named(user, v4_32):
    name = jax_script(user, "for _ in range(2 if jax.process_index() == 0 else 3): step()")
    run = user.exec("v4-32", v4_32, *SOON, name)
    assert diagnosed(run) == ("program_mismatch", [3])
    assert "train.py:5 in step" in run.summary["diagnosis"]["summary"]
    assert "Process 0 is host 3" in run.stderr


@pytest.mark.parametrize("call", ["step()", "kept = jax.jit(lambda own: own.sum())(spread())"], ids=["awaited", "left"])
def test_a_collective_of_process_0_alone_is_named(user, two_v4_16, call):
    run = user.exec("v4-16", two_v4_16, *SOON, jax_script(user, f"if jax.process_index() == 0: {call}"))
    assert diagnosed(run) == ("program_mismatch", [1])
    assert "Process 0 is host 1" in run.stderr


def test_a_host_that_works_on_alone_is_left_in_peace(user, two_v4_16):
    body = """
        if jax.process_index() == 0:
            until, work = time.monotonic() + 8, jax.jit(lambda own: own @ own)
            while time.monotonic() < until:
                work(np.ones((1500, 1500))).block_until_ready()
            time.sleep(8)
            print("uploaded")
    """
    assert "uploaded" in user.exec("v4-16", two_v4_16, *SOON, jax_script(user, body)).finish().stdout


def test_a_loader_that_uses_jax_after_a_fork_is_named_with_its_stack(user, two_v4_16):
    body = """
        import multiprocessing
        def load(size): return float((jax.numpy.ones((size, size)) @ jax.numpy.ones((size, size))).sum())
        multiprocessing.get_context("fork").Pool(1).map(load, [512])
    """
    run = user.exec("v4-16", two_v4_16, *SOON, jax_script(user, body))
    assert diagnosed(run) == ("unsupported_call", [0, 1])
    assert "at train.py:9 in load. It was forked" in run.summary["diagnosis"]["summary"]
    assert "in a child process:\n    train.py:9 in load" in run.summary["diagnosis"]["evidence"]


def test_data_that_differs_where_jax_wants_it_equal_is_named(user, two_v4_16):
    body = "jax.device_put(np.float32([os.getpid()]), jax.NamedSharding(rows.mesh, jax.P()))"
    assert diagnosed(user.exec("v4-16", two_v4_16, jax_script(user, body)))[0] == "data_mismatch"


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_checkpoint_needs_one_folder(user, two_v4_16, tmp_path, is_shared):
    body = f"""
        import orbax.checkpoint as ocp
        with ocp.CheckpointManager(os.path.abspath({str(tmp_path) if is_shared else "saved"!r})) as manager:
            manager.save(1, args=ocp.args.StandardSave({{"w": spread()}}))
    """
    run = user.exec("v4-16", two_v4_16, jax_script(user, body))
    if is_shared:
        run.finish()
        assert [path.name for path in tmp_path.iterdir()] == ["1"]
    else:
        assert diagnosed(run) == ("storage_not_shared", [0])


def test_every_host_has_its_time_to_save_although_another_has_ended(user, two_v4_16):
    code = """
        import os, signal, sys, time, tpu_ray
        def save(*_):
            time.sleep(4 * tpu_ray.current_host().rank)
            open("saved", "w").close()
            sys.exit(143)
        signal.signal(signal.SIGTERM, save)
        print("up", os.getpid())
        time.sleep(999)
    """
    run = user.exec("v4-16", two_v4_16, script(user, code))
    run.wait_for(lambda: run.stdout.count("] up") == 2)
    run.process.send_signal(signal.SIGTERM)
    assert "30 s to save" in run.finish(130).output
    assert "has not ended" not in run.output
    assert sorted(path.parent.name for path in run.folder.glob("files/*/saved")) == ["host0", "host1"]


def test_a_handler_from_before_jax_runs_and_a_save_that_fails_is_shown(user, two_v4_16):
    code = """
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: open("/dev/full", "wb", 0).write(b"state"))
        import jax
        print("up", os.getpid())
        while True: time.sleep(0.1)
    """
    run = user.exec("v4-16", two_v4_16, script(user, code))
    run.wait_for(lambda: run.stdout.count("] up") == 2)
    run.process.send_signal(signal.SIGINT)
    [warning] = [event["diagnosis"] for event in run.finish(130).events("warning")]
    assert (warning["cause"], warning["hosts"]) == ("storage_error", [0, 1])


def test_a_drain_and_the_clouds_notice_each_bring_a_save_and_a_move(user):
    code = f"""
        import os, signal, sys, time, tpu_ray
        from pathlib import Path
        folder = Path({str(user.folder)!r})
        signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / f"saved-{{os.getpid()}}").touch()))
        print("up", os.getpid())
        time.sleep(999)
    """
    values = {"instance/preempted": "FALSE"}
    with (
        fake_metadata(values) as cloud_a,
        fake_metadata(values) as cloud_b,
        tpu_ray.emulate("v4-16", 2, {1: cloud_a.env, 3: cloud_b.env}, dashboard=False) as pod,
    ):
        run = user.exec("v4-16", pod.address, "--max-restarts", "1", script(user, code))
        run.wait_for(lambda: run.stdout.count("] up") == 2)
        first = next(live for live in survey() if live.state == "busy")
        evict(pod, 2 * int(first.name[-1]))
        run.wait_for(lambda: run.stdout.count("] up") == 4)
        cloud = (cloud_b, cloud_a)[int(first.name[-1])]
        cloud.set("instance/maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
        run.wait_for(lambda: "the run goes on here until then" in " ".join(run.output.split()))
        assert len(list(user.folder.glob("saved-*"))) == 2, "An early notice does not stop the script."
        cloud.set("instance/preempted", "TRUE")
        assert diagnosed(run) == ("preempted", [1])
    assert [event["diagnosis"]["cause"] for event in run.events("restart")] == ["preempted"]
    assert {path.name[6:] for path in user.folder.glob("saved-*")} == set(re.findall(r"\] up (\d+)", run.stdout))


def test_a_script_that_ignores_sigterm_is_killed_when_its_time_is_up(user, two_v4_16):
    code = "import os, signal, time; signal.signal(signal.SIGTERM, print); print('up', os.getpid()); time.sleep(999)"
    run = user.exec("v4-16", two_v4_16, "--timeout", "save_s=1", "-c", code)
    run.wait_for(lambda: run.stdout.count("] up") == 2)
    run.process.send_signal(signal.SIGINT)
    assert "has not ended on hosts 0-1" in run.finish(130).output
