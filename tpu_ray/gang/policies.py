"""What follows a failure: whether to try again, and on what slices. Both policies are pure, and schedule nothing."""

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
_HARDWARE = (Cause.HARDWARE_FAULT, Cause.DEVICE_BUSY)
_LOSS_REMEMBERED_S = 1800


@dataclass(frozen=True)
class Failure:
    """One entry in a run's history, which is all that the policies know."""

    cause: Cause
    furthest_step: int
    slice_id: str
    """Of the slice that is to blame."""
    preempted: bool = False
    hosts_gone: bool = False
    permanent: bool = False
    saved_step: int = 0
    """The last step at which a save had begun."""
    ran_s: float = 0
    """Since the restart before."""
    time: float = 0


@dataclass(frozen=True)
class RetryDecision:
    """Whether to try again, and after how long."""

    retry: bool
    wait_s: float = 0
    reason: str = ""
    """Which budget is used up, if that is why not."""


@dataclass(frozen=True)
class RetryPolicy:
    """Decides whether a failure is worth a restart."""

    max_failures: int = 10
    """Restarts after anything but a preemption. Reaching a later checkpoint restores this budget, and the next."""
    max_preemptions: int = 100
    max_without_progress: int = 3
    """Restarts in a row that fail before getting further than the run had been."""
    backoff_s: float = 5
    """The first wait before a restart. It grows while failures follow each other without progress."""
    max_restarts: int | None = None
    """Of all kinds together, for the whole run."""

    def decide(self, history: Sequence[Failure]) -> RetryDecision:
        """About the last failure in the history."""
        latest = history[-1]
        if latest.permanent or latest.cause not in _MAY_PASS:
            return RetryDecision(False)
        if reason := self._used_up(history):
            return RetryDecision(False, reason=reason)
        if latest.hosts_gone or latest.preempted:
            return RetryDecision(True)
        return RetryDecision(True, self._backoff_s([failure for failure in history if not failure.preempted]))

    def _used_up(self, history: Sequence[Failure]) -> str | None:
        *earlier, latest = history
        if self.max_restarts is not None and len(history) > self.max_restarts:
            return f"the {self.max_restarts} restarts allowed are used up"
        saved_step = max(failure.saved_step for failure in history)
        counted = [own for own in earlier if own.preempted == latest.preempted and own.furthest_step >= saved_step]
        allowed, kind = (self.max_preemptions, "preemptions") if latest.preempted else (self.max_failures, "failures")
        if len(counted) >= allowed:
            return f"the {allowed} restarts allowed for {kind} are used up"
        stuck = sum(failure.furthest_step == latest.furthest_step for failure in counted)
        if not latest.preempted and stuck >= self.max_without_progress:
            return f"{self.max_without_progress} restarts got no further than step {latest.furthest_step}"
        return None

    def _backoff_s(self, failures: Sequence[Failure]) -> float:
        def is_repeat(index: int) -> bool:
            # A script that reports no steps shows its progress only by running for long.
            now, before = failures[index], failures[index - 1]
            return now.furthest_step == before.furthest_step and now.ran_s < _MAX_BACKOFF_S

        repeats = len(list(takewhile(is_repeat, range(len(failures) - 1, 0, -1))))
        waits = repeats + (failures[-1].cause in _OUTAGES)
        longest_s = max(_MAX_BACKOFF_S, self.backoff_s)
        return min(self.backoff_s * float(_BACKOFF_FACTOR) ** min(waits - 1, 99), longest_s) if waits else 0


class Action(StrEnum):
    """Where a restart happens. The `restart` event stores these."""

    RESTART = "restart"
    PREFER_MOVE = "prefer_move"
    """On other slices if enough are free, and else in place."""
    MOVE = "move"


@dataclass(frozen=True)
class ScalingDecision:
    """Whether to go on with the slice that has failed."""

    action: Action
    reason: str = ""


@dataclass(frozen=True)
class ScalingPolicy:
    """Decides when to give a slice up, and when to take one that has appeared."""

    max_per_slice: int = 3
    """Failures on one slice after which another is taken, if one is free."""
    backoff_s: float = 5

    def decide(self, history: Sequence[Failure], *, can_shrink: bool = False) -> ScalingDecision:
        latest = history[-1]
        if latest.hosts_gone:
            return ScalingDecision(Action.MOVE, "a host is gone")
        here = [
            failure
            for failure in history
            if failure.slice_id == latest.slice_id
            and not failure.preempted
            and failure.cause is not Cause.STORAGE_ERROR
        ]
        if can_shrink and sum(failure.furthest_step == latest.furthest_step for failure in here) >= self.max_per_slice:
            return ScalingDecision(Action.MOVE, "this slice keeps failing")
        if latest.cause in _HARDWARE or len(here) >= self.max_per_slice:
            return ScalingDecision(Action.PREFER_MOVE, "this slice keeps failing")
        return ScalingDecision(Action.RESTART)

    def steady_s(self, history: Sequence[Failure], now: float) -> float:
        """How long a slice must have been free before a run stops to take it. Each recent loss makes that longer."""
        losses = sum(failure.hosts_gone and now - failure.time < _LOSS_REMEMBERED_S for failure in history)
        return min(self.backoff_s * float(_BACKOFF_FACTOR) ** min(max(losses - 1, 0), 99), _LOSS_REMEMBERED_S)
