"""Which host the others are waiting for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tpu_ray.core import settings
from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.messages import HostView, Phase
from tpu_ray.core.text import name_hosts
from tpu_ray.core.tracebacks import is_the_users_file

_FRAMEWORK_FRAME = re.compile(r"/(?:jax|jaxlib|orbax|torch_xla|torch/distributed|tpu_ray/frameworks)/")
_WAITING_LINE = re.compile(r"block_until_ready|device_get|all_?reduce|all_?gather|barrier|psum|\.item\(")
_FETCHING_LINE = re.compile(r"^(?!.*(?:sleep|wait)\().*(?:\b(?:float|int|print)|\.(?:cpu|numpy|tolist|backward))\(")
_SAVING_FRAME = re.compile(
    r"/orbax/|/safetensors/|/torch/serialization|/checkpoint/| in \w*(?:checkpoint|save|restore)"
)
_OUR_FRAME = re.compile(r"/tpu_ray/(?:frameworks|training|checkpoint)/")
_LAUNCH_FRAME = " in run_multiprocess"
_MAX_FRAMES = 8


def diagnose_stall(views: list[HostView], what: str, setting: str) -> Diagnosis:
    """`what` says what did not happen in time, and `setting` names the deadline that would allow more."""
    evidence = describe_hosts(views)
    if silent := [view.rank for view in views if view.stack is None]:
        summary = f"{what}; no answer from {name_hosts(silent)}"
        fix = "See whether the VM is up with `tpu-ray status`."
        return Diagnosis(Cause.HOST_LOST, summary, fix, silent, evidence, [Cause.HOST_STALLED])
    if any(view.progress.isolated for view in views):
        # No host waits for another, so each that has not returned is late by itself.
        if hosts := _ranks(views, _is_stopped):
            reason = f"{_are(hosts)} stopped by a signal"
        else:
            hosts, reason = _ranks(views, lambda view: not view.idle), "had not returned"
        fix = _look_at(hosts, setting)
        return Diagnosis(Cause.HOST_STALLED, f"{what}; {name_hosts(hosts)} {reason}", fix, hosts, evidence)
    for rule in (_stopped, _behind, _outside_collective, _still_running, _odd_stack):
        hosts, reason = rule(views)
        # What is true of every host singles none out. A stopped host is at fault all the same.
        if hosts and (len(hosts) < len(views) or rule is _stopped):
            skipped = not {view.rank for view in views if view.idle}.isdisjoint(hosts)
            fix = (
                "Every host must make the same collective calls. Look for a branch on the rank or on the host's data."
                if skipped
                else _look_at(hosts, setting)
            )
            others = [Cause.PROGRAM_MISMATCH] if skipped or rule in (_still_running, _odd_stack) else []
            summary = f"{what}; {name_hosts(hosts)} {_are(hosts)} {reason}"
            return Diagnosis(Cause.HOST_STALLED, summary, fix, hosts, evidence, others)
    all_wait = all(map(in_collective, views))
    return Diagnosis(
        Cause.HOST_STALLED,
        f"{what}; no host stands out",
        f"Look at the stacks above. If the work just takes this long, raise {setting}.",
        evidence=evidence,
        alternatives=[Cause.PROGRAM_MISMATCH, Cause.NETWORK_BLOCKED, Cause.HARDWARE_FAULT] if all_wait else [],
    )


def suspect_silent_hosts(views: list[HostView], secondary: Diagnosis, complaining: Collection[int]) -> Diagnosis:
    """Hosts complain about a peer, and no peer has failed: it is one of those that don't complain."""
    stall = diagnose_stall(views, "hosts gave up waiting for a peer", settings.setting("the timeout stall_s"))
    if stall.cause is Cause.HOST_LOST:
        return stall
    quiet = [view.rank for view in views if view.rank not in complaining]
    suspects = [rank for rank in stall.hosts if rank not in complaining] or (quiet if len(quiet) == 1 else [])
    if not suspects:
        return replace(secondary, hosts=[], alternatives=[Cause.NETWORK_BLOCKED, Cause.PROGRAM_MISMATCH])
    summary = "the other hosts gave up waiting for it in a collective"
    fix = "Every host must make the same collective calls, at about the same time. Look at this host's stack."
    evidence = "\n".join([stall.evidence, *secondary.evidence.splitlines()[-1:]])
    if all(view.progress.ended for view in views if view.rank in suspects):
        summary = "its script finished while the other hosts waited for it in a collective"
        fix = "Every host must make the same collective calls. Give all the same number of steps."
        return Diagnosis(Cause.PROGRAM_MISMATCH, summary, fix, suspects, secondary.evidence)
    return Diagnosis(Cause.HOST_STALLED, summary, fix, suspects, evidence, [Cause.PROGRAM_MISMATCH])


def is_saving(views: list[HostView]) -> bool:
    """A user's own loop does not say when it saves or restores, but its stack does."""
    stacks = [view.stack for view in views if view.stack and not view.stack.stopped]
    return len(stacks) == len(views) and any(_SAVING_FRAME.search(frame) for stack in stacks for frame in stack.frames)


def diagnose_start(views: list[HostView], waited_s: float) -> Diagnosis:
    """For runtimes that never finished starting."""
    evidence = describe_hosts(views)
    what = f"the runtimes had not started after {waited_s:.0f} s"
    absent = [view.rank for view in views if view.stack is None or view.stack.stopped] or [
        view.rank for view in views if view.progress.phase not in (Phase.JOINING, Phase.FINDING_DEVICES, None)
    ]
    if not absent and any(view.progress.phase is Phase.JOINING for view in views):
        # A script that has not imported its framework is in no phase, and is waiting for nobody.
        absent = [view.rank for view in views if view.progress.phase is None]
    if absent:
        fix = "Every host must start the framework. Look at what these are doing; if it is just slow, raise init_s."
        return Diagnosis(Cause.HOST_MISSING, f"{what}: {name_hosts(absent)} did not arrive", fix, absent, evidence)
    if joining := [view.rank for view in views if view.progress.phase is Phase.JOINING]:
        return Diagnosis(
            Cause.NETWORK_BLOCKED,
            f"{what}: every host is up, but they did not meet at the coordinator",
            "Run `tpu-ray doctor` to test the ports, and unset any proxy variables on the hosts.",
            joining if len(joining) < len(views) else [],
            evidence,
            [Cause.BAD_ENVIRONMENT],
        )
    waiting = [view.rank for view in views if not view.idle]
    isolated = any(view.progress.isolated for view in views)
    return Diagnosis(
        Cause.TOPOLOGY_UNAVAILABLE,
        f"{what}: {'their own' if isolated else 'the hosts met, but their'} devices did not come up",
        "Run `tpu-ray doctor`, and read /tmp/tpu_logs on the hosts. If all is in order, recreate the slice.",
        waiting if len(waiting) < len(views) else [],
        evidence,
        [
            *([] if isolated else [Cause.NETWORK_BLOCKED]),
            Cause.DEVICE_BUSY,
            Cause.BAD_ENVIRONMENT,
            Cause.HARDWARE_FAULT,
        ],
    )


def describe_hosts(views: list[HostView]) -> str:
    """Every host's steps and stack, equal ones grouped and the rarest first."""
    groups: dict[str, list[int]] = defaultdict(list)
    for view in views:
        groups[_describe(view)].append(view.rank)
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return "\n".join(f"{name_hosts(ranks)}: {text}" for text, ranks in ordered)


def _describe(view: HostView) -> str:
    if view.stack is None:
        return "no answer"
    progress, facts = view.progress, []
    if progress.dispatched is not None:
        facts.append(f"dispatched step {progress.dispatched}, finished {progress.finished}")
    if progress.phase:
        facts.append(progress.phase)
    if view.stack.stopped:
        facts.append("stopped by a signal")
    if view.idle:
        return "; ".join([*facts, "returned from the call"])
    frames = [*_innermost(view.stack.frames), f"  {view.stack.source_line}"] if view.stack.frames else ["no stack"]
    for child in view.stack.children:
        frames += [
            "in a child process:",
            *(f"  {own}" for own in (*_innermost(child.frames), f"  {child.source_line}")),
        ]
    return "\n  ".join(["; ".join(facts), *frames]).rstrip()


def users_frame(frames: Sequence[str]) -> str:
    """The innermost, or nothing."""
    return next((own for own in reversed(frames) if is_the_users_file(own) and not _OUR_FRAME.search(own)), "")


def _innermost(frames: tuple[str, ...]) -> tuple[str, ...]:
    own, last = users_frame(frames), frames[-_MAX_FRAMES:]
    return last if not own or own in last else (own, "...", *last[2:])


Verdict = tuple[list[int], str]
"""The hosts that a rule points to, and what it says of them."""
_NOBODY: Verdict = ([], "")


def _look_at(hosts: list[int], setting: str) -> str:
    return f"Look at the stack of {name_hosts(hosts)}. If that wait is expected, raise {setting}."


def _are(hosts: list[int]) -> str:
    return "is" if len(hosts) == 1 else "are"


def _ranks(views: list[HostView], test: Callable[[HostView], bool]) -> list[int]:
    return [view.rank for view in views if test(view)]


def in_collective(view: HostView) -> bool:
    if view.idle or not view.stack or not view.stack.frames:
        return False
    if any(_LAUNCH_FRAME in frame for frame in view.stack.frames):
        children = view.stack.children
        return bool(children) and all(is_in_framework(own.frames) or _waits_at(own.source_line) for own in children)
    if _FRAMEWORK_FRAME.search(view.stack.frames[-1]):
        return view.progress.phase is not Phase.COMPILING
    return _waits_at(view.stack.source_line) if view.stack.source_line else view.stack.on_lock


def _waits_at(line: str) -> bool:
    """A value comes from a device in native code, which has no frame."""
    return bool(_WAITING_LINE.search(line) or _FETCHING_LINE.search(line))


def is_in_framework(frames: tuple[str, ...]) -> bool:
    """It may be blocked on one of Python's own locks there."""
    return bool(_FRAMEWORK_FRAME.search(next((own for own in reversed(frames) if "/threading.py" not in own), "")))


def _is_stopped(view: HostView) -> bool:
    return bool(view.stack and view.stack.stopped)


def _stopped(views: list[HostView]) -> Verdict:
    return _ranks(views, _is_stopped), "stopped by a signal"


def _behind(views: list[HostView]) -> Verdict:
    if any(view.progress.dispatched is None for view in views):
        return _NOBODY
    positions = {view.rank: (view.progress.dispatched or 0, view.progress.finished or 0) for view in views}
    last = min(positions.values())
    behind = [view for view in views if positions[view.rank] == last]
    # Hosts that wait for one that ran ahead, skipping a collective, are behind through no fault of theirs.
    if all(map(in_collective, behind)) and not all(map(in_collective, views)):
        return _NOBODY
    return [view.rank for view in behind], "behind the others"


def _outside_collective(views: list[HostView]) -> Verdict:
    return _ranks(views, lambda view: not in_collective(view)), "not in the collective that the others wait in"


def _still_running(views: list[HostView]) -> Verdict:
    return _ranks(views, lambda view: not view.idle), "still running, and the others have returned"


def _odd_stack(views: list[HostView]) -> Verdict:
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for view in views:
        # Each host has the user's files in a folder of its own.
        groups[tuple(frame.rpartition("/")[2] for frame in view.stack.frames) if view.stack else ()].append(view.rank)
    largest = max(groups.values(), key=len)
    most = set(largest)
    if len(most) * 2 <= len(views):
        return _NOBODY
    return _ranks(views, lambda view: view.rank not in most), "somewhere else than the others"
