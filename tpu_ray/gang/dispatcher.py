"""Follows calls to their end, for one start of the runtimes.

One thread does all of it, so Ctrl-C can't leave a call sent to only some hosts.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.core.messages import (
    Exited,
    GaveUp,
    HostView,
    MemoryRead,
    PreemptionNotice,
    Raised,
    Reported,
    Started,
    Warned,
)
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.diagnosis.agreement import diagnose_new_inputs
from tpu_ray.diagnosis.failure import diagnose_failure, first_causes
from tpu_ray.diagnosis.pace import diagnose_recompiling
from tpu_ray.diagnosis.stall import diagnose_stall, diagnose_start, is_saving, suspect_silent_hosts
from tpu_ray.gang.actors import ActorGroup
from tpu_ray.gang.calls import GangCall, Kind, Packed
from tpu_ray.gang.failures import FailureDecision, FailureTracker
from tpu_ray.gang.newswire import Newswire
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.output import HostOutput
from tpu_ray.gang.watchdog import Alarm, Watchdog
from tpu_ray.host.status import HostStatus
from tpu_ray.runtime import serialization
from tpu_ray.runtime.context import wait_for_devices

_TICK_S = 0.4
_TROUBLED_TICK_S = 0.1
_ANSWER_TIMEOUT_S = 5
_MAX_WARNINGS = 8
# Hosts that are lost together rarely go in the same instant.
_LOST_TOGETHER_S = 1
_HOST_GONE = (Cause.HOST_LOST, Cause.PREEMPTED)


class CallDispatcher:
    def __init__(
        self, hosts: ActorGroup, generation: int, timeouts: Timeouts, observer: Observer, output: HostOutput
    ) -> None:
        self.failure: GangError | None = None
        """Why the runtimes were stopped."""
        self.notices: dict[int, PreemptionNotice] = {}
        self.unreachable: set[int] = set()
        self._hosts, self._timeouts, self._observer, self._output = hosts, timeouts, observer, output
        self._ranks = range(len(hosts.actors))
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.Lock()
        self._calls: deque[GangCall] = deque()
        self._now = 0.0
        self._watchdog = Watchdog(timeouts, len(self._ranks), self._now)
        self._heard_at = [self._now for _ in self._ranks]
        self._failures = FailureTracker(len(self._ranks))
        self._warnings: list[Diagnosis] = []
        self._warned_of_recompiling = False
        self._wire = Newswire(hosts, generation, self._inbox.put, self._hear, self._read, self._lose)
        self._thread = threading.Thread(target=self._run, name="tpu-ray-monitor", daemon=True)
        self._thread.start()

    def raise_if_stopped(self) -> None:
        if self.failure:
            raise _stopped_earlier(self.failure)

    def submit(self, call: GangCall) -> None:
        with self._accepting:
            self.raise_if_stopped()
            self._inbox.put(partial(self._send, call))

    def stop(self, reason: Diagnosis) -> None:
        """Returns once the runtimes have ended. Calls in flight fail for this reason."""
        self._inbox.put(partial(self._stop, [reason]))
        self._thread.join()

    def _run(self) -> None:
        woke_at, checked_at = time.monotonic(), self._now
        try:
            while not self.failure:
                work, tick_s = None, _TROUBLED_TICK_S if self._failures else _TICK_S
                with suppress(Empty):
                    work = self._inbox.get(timeout=tick_s)
                # Time in which the driver itself was held up is not the hosts' fault.
                self._now += min(time.monotonic() - woke_at, 1)
                woke_at = time.monotonic()
                if work:
                    work()
                if self._failures and self._inbox.empty():
                    self._settle()
                if self._now - checked_at >= tick_s and not self.failure:
                    checked_at = self._now
                    self._check()
        except Exception as error:
            summary = f"the driver could not follow its gang: {error!r}"
            self._stop([Diagnosis(Cause.UNKNOWN, summary, "Check that Ray is still connected, and reserve again.")])
        while not self._inbox.empty():
            self._inbox.get()()

    def _send(self, call: GangCall) -> None:
        if self.failure:
            call.future.set_exception(_stopped_earlier(self.failure))
            return
        call.began = self._now
        self._calls.append(call)
        self._wire.send(call)

    def _hear(self, rank: int, is_held_up: bool) -> None:
        self._heard_at[rank] = self._now
        # Its progress can't be read until a large reply has arrived. Our own steps have none.
        if is_held_up and self._calls and self._calls[0].kind is not Kind.STEP:
            self._watchdog.excuse(self._now)

    def _read(self, rank: int, news: HostStatus) -> None:
        if news.output:
            self._output.add(rank, news.output)
            self._watchdog.observe_output(self._now)
        if self.failure or rank in self.unreachable:
            return
        if news.progress:
            self._watchdog.observe(rank, news.progress, self._now)
        self._watchdog.observe_process(rank, news.stopped)
        for message in news.messages:
            match message:
                case (number, outcome):
                    self._record(rank, self._calls[number - self._calls[0].number], outcome)
                case Exited(code=0) if self._calls and self._calls[0].kind is Kind.SCRIPT:
                    if rank not in self._calls[0].replies:
                        self._record(rank, self._calls[0], serialization.dumps(None))
                case Exited():
                    self._failures.runtime_gone = True
                    self._trouble(rank, message, "")
                case Started(pid):
                    self._observer.event("runtime_started", rank=rank, pid=pid)
                case Reported(step, metrics):
                    self._observer.event("report", rank=rank, step=step, metrics=metrics)
                case MemoryRead(readings):
                    self._observer.memory(readings)
                case Warned(diagnosis) if len(self._warnings) < _MAX_WARNINGS and diagnosis not in self._warnings:
                    self._warnings.append(diagnosis)
                    self._observer.warning(diagnosis)
                case GaveUp(raised) if self._calls:
                    self._trouble(rank, raised, self._calls[0].name)
                case PreemptionNotice():
                    self.notices[rank] = message

    def _record(self, rank: int, call: GangCall, outcome: bytes | Raised) -> None:
        if isinstance(outcome, Raised):
            self._trouble(rank, outcome, call.name)
        call.replies[rank] = None if isinstance(outcome, Raised) else outcome
        while self._calls and self._all_replied(self._calls[0]) and None not in self._calls[0].replies.values():
            done = self._calls.popleft()
            if self._calls:
                self._calls[0].began = self._now
            done.future.set_result([done.replies[rank] or b"" for rank in self._ranks])

    def _all_replied(self, call: GangCall) -> bool:
        return len(call.replies) == len(self._ranks)

    def _lose(self, rank: int, error: Exception) -> None:
        if self.failure or rank in self.unreachable:
            return
        self.unreachable.add(rank)
        self._failures.runtime_gone = True
        # As its node goes, a host may report that its runtime died. The node is the cause.
        self._failures.by_rank.pop(rank, None)
        self._failures.add(rank, self._hosts.diagnose({rank: error})[0], self._now)
        # Telling what became of a host can take seconds, so any others are looked at together, in `_stop`.
        self._settle()

    def _trouble(self, rank: int, evidence: Raised | Exited, call_name: str) -> None:
        self._failures.add(rank, diagnose_failure(rank, evidence, call_name), self._now)

    def _settle(self) -> None:
        """Ends the trouble as soon as its cause is known, and whether the runtimes can stay."""
        failures = self._failures
        match FailureDecision.WAIT if self.failure else failures.decide(self._calls, self._now):
            case FailureDecision.STOP:
                self._stop(failures.findings)
            case FailureDecision.SUSPECT_SILENT_HOSTS:
                self._stop([suspect_silent_hosts(self._inspect(), failures.findings[0], failures.by_rank)])
            case FailureDecision.DRAIN:
                packed = Packed(serialization.dumps((wait_for_devices, (), {})), [[] for _ in self._ranks])
                failures.since = self._now
                self._send(GangCall("wait for the devices", packed, Kind.DRAIN))
            case FailureDecision.FAIL_THE_CALL:
                failed, findings, self._failures = self._calls[0], failures.findings, FailureTracker(len(self._ranks))
                self._calls.clear()
                failed.future.set_exception(GangError(findings[0], findings))

    def _check(self) -> None:
        longest_silent = min(self._ranks, key=self._heard_at.__getitem__)
        if self._now - self._heard_at[longest_silent] > self._timeouts.heartbeat_s:
            self._lose(longest_silent, TimeoutError(f"no heartbeat for {self._timeouts.heartbeat_s:g} s"))
        elif self._failures:
            self._settle()
        elif mismatch := diagnose_new_inputs(self._watchdog.progress):
            self._stop([mismatch])
        elif self._calls and (alarm := self._watchdog.check(self._calls[0], self._now)):
            self._sound(alarm)
        elif not self._warned_of_recompiling and (warning := diagnose_recompiling(self._watchdog.progress)):
            self._warned_of_recompiling = True
            self._observer.warning(warning)

    def _sound(self, alarm: Alarm) -> None:
        views = self._inspect()
        # The alarm rests on news that is up to a heartbeat old.
        moved = alarm.quietest is not None and views[alarm.quietest].progress != self._watchdog.progress[alarm.quietest]
        if moved or (alarm.excusable and is_saving(views)):
            self._watchdog.excuse(self._now)
            return
        if alarm.while_starting:
            finding = diagnose_start(views, alarm.waited_s)
        else:
            finding = diagnose_stall(views, alarm.what, alarm.setting)
        if alarm.fatal:
            self._stop([finding])
        else:
            self._observer.warning(replace(finding, severity=Severity.WARNING))

    def _inspect(self) -> list[HostView]:
        views = []
        for rank, answer in enumerate(self._hosts.try_all(lambda _, actor: actor.inspect.remote(), _ANSWER_TIMEOUT_S)):
            progress, stack = (self._watchdog.progress[rank], None) if isinstance(answer, Exception) else answer
            idle = progress.ended or not self._calls or rank in self._calls[-1].replies
            views.append(HostView(rank, progress, stack, idle))
        return views

    def _stop(self, findings: list[Diagnosis]) -> None:
        if self.failure:
            return
        self._wire.open = False
        # If Ray itself has gone, so have the runtimes.
        with suppress(Exception):
            findings = first_causes(self._stop_runtimes(findings))
        with self._accepting:
            self.failure = GangError(findings[0], findings)
        while self._calls:
            self._calls.popleft().future.set_exception(GangError(findings[0], findings))

    def _stop_runtimes(self, findings: list[Diagnosis]) -> list[Diagnosis]:
        """Adds the hosts that turn out to have failed too: a VM goes silently, and its peers may fail first."""
        if self.unreachable and findings[0].cause in _HOST_GONE:
            time.sleep(_LOST_TOGETHER_S)
        answers = self._hosts.try_all(lambda _, actor: actor.stop.remote(), _ANSWER_TIMEOUT_S, self.unreachable)
        silent, found = {}, []
        for rank, answer in enumerate(answers):
            if not isinstance(answer, Exception):
                output, exited = answer
                if output:
                    self._output.add(rank, output)
                found += [diagnose_failure(rank, exited, "")] if exited else []
            elif rank not in self.unreachable:
                silent[rank] = answer
        self.unreachable.update(silent)
        lost = self._hosts.diagnose(silent)
        # A host that ended in any other way may only have followed the first.
        alike = [own for own in (*found, *lost) if own.summary == findings[0].summary]
        return [*(own for own in lost if own.cause in _HOST_GONE), *findings, *alike]


def _stopped_earlier(failure: GangError) -> GangError:
    first, *others = failure.findings
    futile = first.permanent or "restart()" in first.fix
    fix = first.fix if futile else f"Call gang.restart(): this stopped the runtimes. {first.fix}"
    again = replace(first, fix=fix)
    return GangError(again, [again, *others])
