"""Whether to try again, and where. It schedules nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import takewhile

from tpu_ray.core.errors import Cause

_MAY_PASS = {
    Cause.HOST_CRASHED,
    Cause.HOST_STALLED,
    Cause.HOST_LOST,
    Cause.HOST_MISSING,
    Cause.PREEMPTED,
    Cause.PEER_FAILED,
    Cause.HARDWARE_FAULT,
    Cause.DEVICE_BUSY,
    Cause.NETWORK_BLOCKED,
    Cause.TOPOLOGY_UNAVAILABLE,
    Cause.STORAGE_ERROR,
    Cause.UNKNOWN,
}
# New runtimes do nothing for these, so even the first restart waits.
_OUTAGES = (Cause.STORAGE_ERROR, Cause.NETWORK_BLOCKED)
_BACKOFF_FACTOR = 4
_MAX_BACKOFF_S = 300


@dataclass(frozen=True)
class RetryPolicy:
    max_failures: int = 10
    """Restarts after anything but a preemption. Reaching a later checkpoint restores this budget, and the next."""
    max_preemptions: int = 100
    max_without_progress: int = 3
    """Restarts in a row that fail before getting further than the run had been."""
    max_per_slice: int = 3
    """Failures on one slice after which another is taken, if one is free."""
    backoff_s: float = 5
    """The first wait before a restart. It grows while failures follow each other without progress."""
    max_restarts: int | None = None
    """Of all kinds together, for the whole run."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    furthest_step: int
    slice_id: str
    preempted: bool = False
    hosts_gone: bool = False
    permanent: bool = False
    saved_step: int = 0
    """The last step at which a save had begun."""
    ran_s: float = 0
    """Since the restart before."""


class Action(StrEnum):
    RESTART = "restart"
    PREFER_MOVE = "prefer_move"
    MOVE = "move"
    STOP = "stop"


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str = ""
    wait_s: float = 0


def decide(policy: RetryPolicy, history: Sequence[Failure]) -> Decision:
    """About the last failure in the history."""
    latest = history[-1]
    if latest.permanent or latest.cause not in _MAY_PASS:
        return Decision(Action.STOP)
    if reason := _used_up(policy, history):
        return Decision(Action.STOP, reason)
    if latest.hosts_gone:
        return Decision(Action.MOVE, "a host is gone")
    failures = [failure for failure in history if not failure.preempted]
    wait_s = 0 if latest.preempted else _backoff_s(policy, failures)
    here = sum(failure.slice_id == latest.slice_id and failure.cause is not Cause.STORAGE_ERROR for failure in failures)
    if latest.cause in (Cause.HARDWARE_FAULT, Cause.DEVICE_BUSY) or here >= policy.max_per_slice:
        return Decision(Action.PREFER_MOVE, "this slice keeps failing", wait_s)
    return Decision(Action.RESTART, wait_s=wait_s)


def _used_up(policy: RetryPolicy, history: Sequence[Failure]) -> str | None:
    *earlier, latest = history
    if policy.max_restarts is not None and len(history) > policy.max_restarts:
        return f"the {policy.max_restarts} restarts allowed are used up"
    saved_step = max(failure.saved_step for failure in history)
    counted = [own for own in earlier if own.preempted == latest.preempted and own.furthest_step >= saved_step]
    allowed, kind = (policy.max_preemptions, "preemptions") if latest.preempted else (policy.max_failures, "failures")
    if len(counted) >= allowed:
        return f"the {allowed} restarts allowed for {kind} are used up"
    stuck = sum(failure.furthest_step == latest.furthest_step for failure in counted)
    if not latest.preempted and stuck >= policy.max_without_progress:
        return f"{policy.max_without_progress} restarts got no further than step {latest.furthest_step}"
    return None


def _backoff_s(policy: RetryPolicy, failures: Sequence[Failure]) -> float:
    def is_repeat(index: int) -> bool:
        # A script that reports no steps shows its progress only by running for long.
        now, before = failures[index], failures[index - 1]
        return now.furthest_step == before.furthest_step and now.ran_s < _MAX_BACKOFF_S

    repeats = len(list(takewhile(is_repeat, range(len(failures) - 1, 0, -1))))
    waits = repeats + (failures[-1].cause in _OUTAGES)
    longest_s = max(_MAX_BACKOFF_S, policy.backoff_s)
    return min(policy.backoff_s * float(_BACKOFF_FACTOR) ** min(waits - 1, 99), longest_s) if waits else 0
