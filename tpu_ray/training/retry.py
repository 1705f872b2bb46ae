"""Whether to try again, and where. It schedules nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from tpu_ray.diagnosis.finding import Cause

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
    Cause.UNKNOWN,
}


@dataclass(frozen=True)
class RetryPolicy:
    max_failures: int = 10
    """Restarts after anything but a preemption."""
    max_preemptions: int = 100
    max_without_progress: int = 3
    """Restarts in a row that fail before getting further than the run had been."""
    max_per_slice: int = 3
    """Failures on one slice after which another is taken, if one is free."""


@dataclass(frozen=True)
class Failure:
    cause: Cause
    furthest_step: int
    slice_id: str
    preempted: bool = False
    hosts_gone: bool = False


class Action(StrEnum):
    RESTART = "restart"
    PREFER_MOVE = "prefer_move"
    MOVE = "move"
    STOP = "stop"


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str = ""


def decide(policy: RetryPolicy, history: Sequence[Failure]) -> Decision:
    """About the last failure in the history."""
    latest = history[-1]
    failures = [failure for failure in history if not failure.preempted]
    if latest.cause not in _MAY_PASS:
        return Decision(Action.STOP)
    if latest.preempted:
        if len(history) - len(failures) > policy.max_preemptions:
            return Decision(Action.STOP, f"the {policy.max_preemptions} restarts allowed for preemptions are used up")
    elif len(failures) > policy.max_failures:
        return Decision(Action.STOP, f"the {policy.max_failures} restarts allowed for failures are used up")
    elif sum(failure.furthest_step == latest.furthest_step for failure in failures) > policy.max_without_progress:
        return Decision(
            Action.STOP, f"{policy.max_without_progress} restarts got no further than step {latest.furthest_step}"
        )
    if latest.hosts_gone:
        return Decision(Action.MOVE, "a host is gone")
    here = sum(failure.slice_id == latest.slice_id for failure in failures)
    if latest.cause in (Cause.HARDWARE_FAULT, Cause.DEVICE_BUSY) or here >= policy.max_per_slice:
        return Decision(Action.PREFER_MOVE, "this slice keeps failing")
    return Decision(Action.RESTART)
