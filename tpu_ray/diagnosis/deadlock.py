"""Waits that can't end: in a collective for hosts that have finished, or in a process forked from a runtime."""

import re
from collections.abc import Iterable, Sequence

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.messages import HostView
from tpu_ray.core.text import name_hosts
from tpu_ray.diagnosis.stall import describe_hosts, in_collective, is_in_framework, users_frame

# A runtime that waits still wakes now and then.
IDLE_SHARE = 0.05
_JAX_CALL = re.compile(r"\b(?:jnp|jax)\.")


def has_finished(view: HostView) -> bool:
    """Wholly, or in one of the processes that it has launched. What it has left on its devices may yet be running."""
    return (view.idle or view.progress.child_ended) and not (view.stack and view.stack.inside.awaits_peers)


def is_abandoned(views: Sequence[HostView]) -> bool:
    """Some have finished, and none of the others does anything but wait."""
    waiting = list(filter(_is_unfinished, views))
    return any(map(has_finished, views)) and bool(waiting) and all(map(waits_for_peers, waiting))


def stands_still(before: Sequence[HostView], now: Sequence[HostView], seconds: float) -> bool:
    for then, view in zip(before, now, strict=True):
        if then.idle and view.idle:
            continue
        if not (then.stack and view.stack) or (then.progress, then.idle) != (view.progress, view.idle):
            return False
        is_elsewhere = (then.stack.frames, then.stack.children) != (view.stack.frames, view.stack.children)
        if is_elsewhere or view.stack.cpu_s - then.stack.cpu_s > IDLE_SHARE * seconds:
            return False
    return True


def diagnose_abandoned(views: list[HostView], waited_s: float, setting: str) -> Diagnosis:
    """The fewer hosts are the odd ones."""
    finished = [view.rank for view in views if has_finished(view)]
    waiting = [view.rank for view in views if _is_unfinished(view)]
    first = [view.rank for view in views if view.stack and view.stack.inside.process_index == 0][:1]
    stacks = (view.stack for view in views if view.stack and not view.idle)
    line = _at_users_line(
        frames for stack in stacks for frames in (*(own.frames for own in stack.children), stack.frames)
    )
    where = f"for {waited_s:.0f} s in a collective{line}"
    if len(waiting) < len(finished) or (waiting == first and len(waiting) == len(finished)):
        hosts, summary = waiting, f"{name_hosts(waiting)} waited {where}, but the others finished without it"
    else:
        hosts, summary = finished, f"{name_hosts(finished)} finished, while the others waited {where}"
    return Diagnosis(
        Cause.PROGRAM_MISMATCH,
        summary + "".join(f". Process 0 is host {rank}" for rank in first),
        "Every host must make the same collective calls. Give all the same number of steps, and keep work on global "
        f"arrays out of `if process_index == 0`. If the wait is expected, raise {setting}.",
        hosts,
        describe_hosts(views),
    )


def has_stuck_fork(views: Sequence[HostView]) -> bool:
    return any(map(_stuck_children, views))


def diagnose_stuck_fork(views: list[HostView], waited_s: float) -> Diagnosis:
    line = _at_users_line(child for view in views for child in _stuck_children(view))
    return Diagnosis(
        Cause.UNSUPPORTED_CALL,
        f"a forked process has waited for {waited_s:.0f} s in the framework{line}. It was forked after the devices "
        "had started, and their threads don't exist in it",
        "Use only NumPy in a loader's workers. Or use threads, or `multiprocessing.get_context('spawn')` with the "
        "workers kept to the CPU.",
        [view.rank for view in views if _stuck_children(view)],
        describe_hosts(views),
    )


def _is_unfinished(view: HostView) -> bool:
    return not (view.idle and has_finished(view))


def waits_for_peers(view: HostView) -> bool:
    if view.progress.isolated or view.progress.phase or not view.stack or view.stack.stopped:
        return False
    known = view.stack.inside.awaits_peers
    return in_collective(view) if known is None else known


def _stuck_children(view: HostView) -> list[tuple[str, ...]]:
    children = view.stack.children if view.stack and view.progress.has_forked else ()
    return [own.frames for own in children if is_in_framework(own.frames) or _JAX_CALL.search(own.source_line)]


def _at_users_line(stacks: Iterable[Sequence[str]]) -> str:
    return next((f" at {own.rpartition('/')[2]}" for own in map(users_frame, stacks) if own), "")
