"""Decides when the hosts have been quiet for too long. It is told the time, and does nothing itself."""

from dataclasses import dataclass, replace

from tpu_ray.core.messages import Phase, Progress
from tpu_ray.core.settings import setting
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.gang.calls import GangCall, Kind

STALL_WARNING_S = 10
_WARN_AFTER_STEPS = 3
_FAIL_AFTER_STEPS = 10
# Until a step has been timed, nothing says that it is not a long one.
_UNTIMED_WARNING_S = 60
_UNTIMED_FACTOR = 2
_STARTING = (Phase.JOINING, Phase.FINDING_DEVICES)


@dataclass(frozen=True)
class Alarm:
    """A deadline that has passed, or is near."""

    fatal: bool
    waited_s: float
    what: str
    setting: str
    while_starting: bool = False
    quietest: int | None = None
    """The host that a stalled step was timed by."""
    excusable: bool = False
    """It is no alarm if the stacks show a save."""


class Watchdog:
    """Keeps each host's progress, and raises an alarm when it stops."""

    def __init__(self, timeouts: Timeouts, num_hosts: int, now: float) -> None:
        self.progress = [Progress(phase=Phase.IMPORTING)] * num_hosts
        self._timeouts = timeouts
        self._moved_at = [now] * num_hosts
        self._stopped = [False] * num_hosts
        self._eased_at = self._printed_at = self._warned_at = now
        self._silence_allowed_s = timeouts.silence_s
        self._call_number: int | None = None

    def observe(self, rank: int, progress: Progress, now: float) -> None:
        if progress != self.progress[rank]:
            self._moved_at[rank] = now
            # The others were only waiting for this host, so their time starts again when it is done.
            if self.progress[rank].phase:
                self._eased_at = now
            self.progress[rank] = progress

    def observe_process(self, rank: int, stopped: bool) -> None:
        self._stopped[rank] = stopped

    def observe_output(self, now: float) -> None:
        self._printed_at = now

    def excuse(self, now: float) -> None:
        self._eased_at = self._warned_at = now

    def quiet_s(self, call: GangCall, now: float) -> float:
        """Since any host last printed or got on."""
        return now - max(call.began, self._printed_at, *self._moved_at)

    def check(self, call: GangCall, now: float) -> Alarm | None:
        """For the oldest call in flight."""
        if call.number != self._call_number:
            self._call_number, self._silence_allowed_s = call.number, self._timeouts.silence_s
        waited_s = now - call.began
        if call.timeout_s is not None and waited_s > call.timeout_s:
            what = f"{call.name} did not return within {call.timeout_s:g} s"
            name = f"the timeout {call.own_deadline}" if call.own_deadline else "timeout_s"
            return Alarm(True, waited_s, what, name, call.kind is Kind.START)
        busy = [rank for rank in range(len(self.progress)) if rank not in call.replies]
        if call.kind is Kind.SCRIPT and (alarm := self._check_script_start(busy, now)):
            return alarm
        # Only the user's own call may sit stopped for long, as under a debugger.
        all_watched = call.kind is Kind.STEP or (call.own_deadline and any(self._stopped))
        watched = [rank for rank in busy if all_watched or self.progress[rank].reported_in == call.number]
        if watched:
            quietest = min(watched, key=self._moved_at.__getitem__)
            moved_at = max(self._moved_at[quietest], call.began)
            alarm = self._check_steps(max(moved_at, self._eased_at), now)
            excusable = not all_watched and now - moved_at < self._timeouts.slow_phase_s
            return alarm and replace(alarm, quietest=quietest, excusable=excusable)
        if (quiet_s := self.quiet_s(call, now)) > self._silence_allowed_s:
            self._silence_allowed_s *= 2
            what = f"{call.name} has been silent for {quiet_s:.0f} s"
            return Alarm(False, quiet_s, what, "the timeout silence_s", call.kind is Kind.START)
        return None

    def _check_script_start(self, busy: list[int], now: float) -> Alarm | None:
        waiting = [rank for rank in busy if self.progress[rank].phase in _STARTING]
        if not waiting:
            return None
        waited_s = now - min(self._moved_at[rank] for rank in waiting)
        # A host whose script has ended will never arrive.
        hopeless = len(busy) < len(self.progress) and waited_s > STALL_WARNING_S / 2
        return Alarm(True, waited_s, "", "", True) if hopeless or waited_s > self._timeouts.init_s else None

    def _check_steps(self, since: float, now: float) -> Alarm | None:
        timed = [host.longest_step_s for host in self.progress if host.longest_step_s is not None]
        stall_s, name = self._timeouts.stall_s, setting("the timeout stall_s")
        if any(self._stopped):
            warn_s, fail_s = STALL_WARNING_S / 2, stall_s
        elif any(host.phase for host in self.progress):
            fail_s, name = self._timeouts.slow_phase_s, setting("the timeout slow_phase_s")
            warn_s = fail_s / 2
        elif timed:
            warn_s = max(STALL_WARNING_S, _WARN_AFTER_STEPS * max(timed))
            fail_s = max(stall_s, _FAIL_AFTER_STEPS * max(timed))
        else:
            warn_s, fail_s = _UNTIMED_WARNING_S, _UNTIMED_FACTOR * stall_s
        quiet_s = now - since
        if quiet_s <= fail_s and (quiet_s <= warn_s or self._warned_at > since):
            return None
        self._warned_at = now
        return Alarm(quiet_s > fail_s, quiet_s, f"no step has finished for {quiet_s:.0f} s", name)
