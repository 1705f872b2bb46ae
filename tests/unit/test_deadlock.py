"""When hosts that wait after others have finished are given up, and when they are left in peace."""

from dataclasses import replace

import pytest

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.messages import HostView, Inside, Phase, Progress, Stack, Thread
from tpu_ray.diagnosis.stall import suspect_silent_hosts
from tpu_ray.gang.deadlock_watch import DeadlockWatch

FRAMES = ("/home/a/train.py:9 in main", "/env/site-packages/jax/_src/array.py:640 in _value")
WAITING = HostView(0, Progress(), Stack(FRAMES, "x", on_lock=True))
FINISHED = HostView(0, Progress(), Stack(), idle=True)
UPLOADING = HostView(0, Progress(), Stack(("/home/a/train.py:20 in upload",), "socket.sendall(data)"))


def inside(view, **fields):
    return replace(view, stack=replace(view.stack, inside=Inside(**fields)))


def outcome(*hosts):
    """A host is a view, or what gives one for a time."""
    watch = DeadlockWatch(40, 0)
    for now in range(600):
        views = [replace(host(now) if callable(host) else host, rank=rank) for rank, host in enumerate(hosts)]
        if watch.is_due(now) and (found := watch.look(views, now)):
            return now, found
    return None


@pytest.mark.parametrize(
    ("hosts", "blamed"),
    [
        ([WAITING, FINISHED, WAITING, inside(WAITING, process_index=0)], [1]),
        ([FINISHED, FINISHED, FINISHED, inside(WAITING, process_index=0)], [3]),
        ([FINISHED, inside(WAITING, process_index=0)], [1]),
        ([WAITING, inside(FINISHED, process_index=0)], [1]),
    ],
)
def test_the_odd_host_the_users_line_and_process_0_are_named_within_a_minute(hosts, blamed):
    seconds, found = outcome(*hosts)
    assert (seconds < 60, found.cause, found.hosts) == (True, "program_mismatch", blamed)
    assert "at train.py:9 in main" in found.summary
    assert f"Process 0 is host {len(hosts) - 1}" in found.summary


LAUNCHING = ("/env/site-packages/torch_xla/_internal/pjrt.py:167 in run_multiprocess", "/lib/threading.py:3 in wait")


@pytest.mark.parametrize(
    ("stack", "is_named"),
    [
        (Stack(FRAMES[:1], "state = step(state, batch)", inside=Inside(awaits_peers=True)), True),
        (Stack(FRAMES[:1], "print(float(loss))"), True),
        (Stack(FRAMES[:1], "time.sleep(float(pause))"), False),
        (Stack(LAUNCHING, children=(Thread(FRAMES[:1], "total += loss.item()"),)), True),
        (Stack(LAUNCHING, children=(Thread(FRAMES[:1], "bucket.upload(file)"),)), False),
    ],
)
def test_a_wait_in_native_code_is_known_by_its_line(stack, is_named):
    found = outcome(FINISHED, replace(WAITING, stack=stack))
    assert (found is not None and "at train.py:9" in found[1].summary) == is_named


def test_a_collective_that_a_script_has_left_on_its_devices_is_named_too():
    found = outcome(FINISHED, FINISHED, inside(FINISHED, awaits_peers=True))[1]
    assert (found.cause, found.hosts) == ("program_mismatch", [2])


def test_hosts_whose_collective_breaks_because_a_script_has_ended_name_that_host():
    broken = Diagnosis(Cause.PEER_FAILED, "A collective lost a peer.", "", evidence="train.py, line 9")
    views = [replace(FINISHED, rank=0), replace(FINISHED, rank=1, progress=Progress(ended=True))]
    found = suspect_silent_hosts(views, broken, [0])
    assert (found.cause, found.hosts, found.evidence) == ("program_mismatch", [1], broken.evidence)


def test_a_child_is_stuck_in_the_framework_only_if_it_was_forked_from_started_devices():
    parent = replace(UPLOADING, stack=replace(UPLOADING.stack, children=(Thread(FRAMES),)))
    assert outcome(WAITING, parent) is None
    found = outcome(WAITING, replace(parent, progress=Progress(has_forked=True)))[1]
    assert (found.cause, found.hosts) == ("unsupported_call", [1])


@pytest.mark.parametrize(
    "hosts",
    [
        [FINISHED, UPLOADING],
        [FINISHED, WAITING, UPLOADING],
        [WAITING, WAITING],
        [FINISHED, inside(WAITING, awaits_peers=False)],
        [inside(FINISHED, awaits_peers=True), WAITING],
        [FINISHED, replace(WAITING, progress=Progress(phase=Phase.COMPILING))],
        [FINISHED, replace(WAITING, progress=Progress(isolated=True))],
        [FINISHED, lambda now: replace(WAITING, stack=replace(WAITING.stack, cpu_s=now / 2))],
        [FINISHED, lambda now: replace(WAITING, progress=Progress(finished=now // 30))],
    ],
    ids=["alone", "late", "none finished", "local work", "long step", "compiling", "isolated", "busy", "reporting"],
)
def test_others_are_left_in_peace(hosts):
    assert outcome(*hosts) is None
