"""Sends calls to the actors and follows them to their end, for one start of the runtimes.

One thread does all of it, a message at a time, so Ctrl-C can't leave a call sent to only some hosts.
"""

import pickle
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from tpu_ray.core.clock import Clock
from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.core.messages import (
    Call,
    Exited,
    GaveUp,
    HostView,
    MaintenanceNotice,
    MemoryRead,
    ParamsLogged,
    PreemptionNotice,
    Raised,
    Reported,
    Started,
    Warned,
)
from tpu_ray.core.text import name_hosts
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.diagnosis.agreement import diagnose_new_inputs
from tpu_ray.diagnosis.failure import diagnose_failure, first_causes
from tpu_ray.diagnosis.pace import diagnose_recompiling
from tpu_ray.diagnosis.stall import diagnose_stall, diagnose_start, is_saving, suspect_silent_hosts
from tpu_ray.gang.actors import ActorGroup
from tpu_ray.gang.calls import GangCall, Kind, Packed
from tpu_ray.gang.deadlock_watch import DeadlockWatch
from tpu_ray.gang.failures import FailureDecision, FailureTracker
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.output import HostOutput
from tpu_ray.gang.watchdog import Alarm, Watchdog
from tpu_ray.host.actor import MAX_CALLS
from tpu_ray.host.status import HostStatus
from tpu_ray.runtime import serialization
from tpu_ray.runtime.context import wait_for_devices

_TICK_S = 0.4
_FAILING_TICK_S = 0.1
_ANSWER_TIMEOUT_S = 5
_MAX_WARNINGS = 8
_QUIET_S = 5
_EXIT_ROUND_S = 1
# Hosts that are lost together rarely go in the same instant.
_LOST_TOGETHER_S = 1
_HOST_GONE = (Cause.HOST_LOST, Cause.PREEMPTED)


class Submit(NamedTuple):
    """A caller's call, to be sent after those before it."""

    call: GangCall


class Answer(NamedTuple):
    """What an actor has returned: a pickled `HostStatus`, nothing, or the reason why it could not."""

    rank: int
    call_number: int | None
    """None for a poll."""
    body: bytes | BaseException


class Stop(NamedTuple):
    """A request to end the runtimes."""

    reason: Diagnosis
    cleanly: bool


Message = Submit | Answer | Stop


@dataclass
class _Host:
    """What has arrived from one actor."""

    heard_at: float = 0
    next_status: int = 1
    early: dict[int, HostStatus] = field(default_factory=dict)
    """By number: those that have overtaken one with a large reply in it."""


class CallDispatcher:
    """Gives each call its results or a diagnosis. After a failure that stops the runtimes, it takes no more."""

    def __init__(
        self,
        actors: ActorGroup,
        generation: int,
        timeouts: Timeouts,
        observer: Observer,
        output: HostOutput,
        clock: Clock,
    ) -> None:
        self.failure: GangError | None = None
        """Why the runtimes were stopped."""
        self.notices: dict[int, PreemptionNotice] = {}
        self.maintenance: dict[int, str] = {}
        self.unreachable: set[int] = set()
        self.is_saving = False
        """Set while a script has its time to save. One that ends meanwhile does not stop the others."""
        self._actors, self._generation, self._timeouts = actors, generation, timeouts
        self._observer, self._output, self._clock = observer, output, clock
        self._hosts = [_Host() for _ in actors.nodes]
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._accepting = threading.Lock()
        self._calls: deque[GangCall] = deque()
        """Those that have not ended, oldest first."""
        self._calls_numbered = self._calls_sent = 0
        self._answers_due: dict[int, int] = {}
        self._now = 0.0
        self._watchdog = Watchdog(timeouts, len(self._hosts), self._now)
        self._failures = FailureTracker(len(self._hosts))
        self._deadlock: tuple[int, DeadlockWatch] | None = None
        """With the number of its call."""
        self._warnings: list[Diagnosis] = []
        self._warned_of_recompiling = False
        self._thread = threading.Thread(target=self._run, name="tpu-ray-dispatcher", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def require_same_inputs(self) -> None:
        """For a caller whose replies may have come before the next look at the deadlines."""
        if mismatch := diagnose_new_inputs(self._watchdog.progress):
            self.stop(mismatch)
            raise self.failure or GangError(mismatch)

    def raise_if_stopped(self) -> None:
        if self.failure:
            raise _stopped_earlier(self.failure)

    def submit(self, call: GangCall) -> None:
        with self._accepting:
            self.raise_if_stopped()
            self._inbox.put(Submit(call))

    def stop(self, reason: Diagnosis, *, cleanly: bool = False) -> None:
        """Returns once the runtimes have ended. Calls in flight fail for this reason.

        With `cleanly`, runtimes that are all idle exit by themselves, so that libtpu can close the chips.
        """
        self._inbox.put(Stop(reason, cleanly))
        self._thread.join()

    # The rest runs on the dispatcher's thread.

    def _run(self) -> None:
        woke_at, checked_at = self._clock.now(), self._now
        try:
            for rank in range(len(self._hosts)):
                self._poll(rank)
            while not self.failure:
                tick_s = _FAILING_TICK_S if self._failures else _TICK_S
                message = self._clock.get(self._inbox, tick_s)
                # Time in which the driver itself was held up is not the hosts' fault.
                self._now += min(self._clock.now() - woke_at, 1)
                woke_at = self._clock.now()
                if message:
                    self._handle(message)
                if self._failures and self._inbox.empty():
                    self._resolve_failures()
                if self._now - checked_at >= tick_s and not self.failure:
                    checked_at = self._now
                    self._check_deadlines()
        except Exception as error:
            summary = f"the driver could not follow its gang: {error!r}"
            self._stop([Diagnosis(Cause.UNKNOWN, summary, "Check that Ray is still connected, and reserve again.")])
        while not self._inbox.empty():
            self._handle(self._inbox.get())

    def _handle(self, message: Message) -> None:
        match message:
            case Answer(rank, call_number, bytes() as body):
                self._on_answer(rank, call_number, body)
            case Answer(rank, _, error):
                self._on_host_lost(rank, error if isinstance(error, Exception) else RuntimeError(repr(error)))
            case Submit(call):
                self._enqueue(call)
            case Stop(reason, cleanly):
                if cleanly and not (self.failure or self._calls or self._failures):
                    self._let_runtimes_exit()
                self._stop([reason])

    # To the hosts.

    def _enqueue(self, call: GangCall) -> None:
        if self.failure:
            call.future.set_exception(_stopped_earlier(self.failure))
            return
        call.number, call.began = self._calls_numbered, self._now
        self._calls_numbered += 1
        self._calls.append(call)
        self._send_next()

    def _send_next(self) -> None:
        if self.failure or self._calls_sent == self._calls_numbered or len(self._answers_due) >= MAX_CALLS:
            return
        call = self._call(self._calls_sent)
        self._calls_sent += 1
        packed, call.packed = call.packed, None
        assert packed is not None
        self._answers_due[call.number] = len(self._hosts)
        inline, stored = ([packed.function], []) if isinstance(packed.function, bytes) else ([], [packed.function])
        request = pickle.dumps((self._generation, *Call(call.number, inline, call.released)))
        refs = [
            actor.call.options(name=call.name).remote(request, *stored, *attachments)
            for actor, attachments in zip(self._actors.handles, packed.attachments, strict=True)
        ]
        # One wait for all hosts costs much less than a callback from each, but nothing else is heard meanwhile.
        if len(self._answers_due) == 1 and (bodies := self._actors.get_if_quick(refs)):
            for rank, body in enumerate(bodies):
                self._inbox.put(Answer(rank, call.number, body))
        else:
            for rank, ref in enumerate(refs):
                self._expect(rank, call.number, ref)

    def _poll(self, rank: int) -> None:
        if not self.failure:
            self._expect(rank, None, self._actors.handles[rank].poll.remote(self._generation, self._actors.round_s))

    def _expect(self, rank: int, call_number: int | None, ref: Any) -> None:
        def arrived(future: Future[bytes]) -> None:
            self._inbox.put(Answer(rank, call_number, future.exception() or future.result()))

        ref.future().add_done_callback(arrived)

    def _call(self, number: int) -> GangCall:
        return self._calls[number - self._calls[0].number]

    # From the hosts.

    def _on_answer(self, rank: int, call_number: int | None, body: bytes) -> None:
        if call_number is None:
            self._poll(rank)
        elif self._answers_due[call_number] > 1:
            self._answers_due[call_number] -= 1
        else:
            del self._answers_due[call_number]
            self._send_next()
        host = self._hosts[rank]
        host.heard_at = self._now
        if body:
            status = HostStatus(*pickle.loads(body))
            host.early[status.number] = status
        while host.next_status in host.early:
            self._on_status(rank, host.early.pop(host.next_status))
            host.next_status += 1
        # Its progress can't be read until a large reply has arrived. Our own steps have none.
        if host.early and self._calls and self._calls[0].kind is not Kind.STEP:
            self._watchdog.excuse(self._now)

    def _on_status(self, rank: int, status: HostStatus) -> None:
        if status.output:
            self._output.add(rank, status.output)
            self._watchdog.observe_output(self._now)
        if self.failure or rank in self.unreachable:
            return
        if status.progress:
            self._watchdog.observe(rank, status.progress, self._now)
        self._watchdog.observe_process(rank, status.stopped)
        for message in status.messages:
            match message:
                case (number, outcome):
                    self._on_reply(rank, self._call(number), outcome)
                # A script is the last call, and may end here while another host is still at the one before it.
                case Exited(code=0) if self._calls and self._calls[-1].kind is Kind.SCRIPT:
                    if rank not in self._calls[-1].replies:
                        self._on_reply(rank, self._calls[-1], serialization.dumps(None))
                case Exited():
                    self._failures.runtime_gone = True
                    self._add_failure(rank, message, "")
                case Started(pid):
                    self._observer.event("runtime_started", rank=rank, pid=pid)
                case Reported(step, metrics, at_s):
                    self._observer.event("report", rank=rank, step=step, metrics=metrics, at_s=at_s)
                case ParamsLogged(params):
                    self._observer.event("script_params", rank=rank, params=params)
                case MemoryRead(readings):
                    self._observer.memory(readings)
                case Warned(diagnosis) if len(self._warnings) < _MAX_WARNINGS and diagnosis not in self._warnings:
                    self._warnings.append(diagnosis)
                    self._observer.warning(diagnosis)
                case GaveUp(raised) if self._calls:
                    self._add_failure(rank, raised, self._calls[0].name)
                case PreemptionNotice():
                    self.notices[rank] = message
                case MaintenanceNotice(str() as reason):
                    self.maintenance[rank] = reason
                case MaintenanceNotice():
                    self.maintenance.pop(rank, None)

    def _on_reply(self, rank: int, call: GangCall, outcome: bytes | Raised) -> None:
        if isinstance(outcome, Raised):
            self._add_failure(rank, outcome, call.name)
        call.replies[rank] = None if isinstance(outcome, Raised) else outcome
        while self._calls and self._has_succeeded(self._calls[0]):
            done = self._calls.popleft()
            if self._calls:
                self._calls[0].began = self._now
            done.future.set_result([done.replies[rank] or b"" for rank in range(len(self._hosts))])

    def _has_succeeded(self, call: GangCall) -> bool:
        return len(call.replies) == len(self._hosts) and None not in call.replies.values()

    # When something is wrong.

    def _add_failure(self, rank: int, evidence: Raised | Exited, call_name: str) -> None:
        self._failures.add(rank, diagnose_failure(rank, evidence, call_name), self._now)

    def _on_host_lost(self, rank: int, error: Exception) -> None:
        if self.failure or rank in self.unreachable:
            return
        self.unreachable.add(rank)
        self._failures.runtime_gone = True
        # As its node goes, a host may report that its runtime died. The node is the cause.
        self._failures.by_rank.pop(rank, None)
        self._failures.add(rank, self._actors.diagnose({rank: error})[0], self._now)
        # Telling what became of a host can take seconds, so any others are looked at together, in `_stop`.
        self._resolve_failures()

    def _resolve_failures(self) -> None:
        """Ends the calls as soon as the cause is known, and whether the runtimes can stay."""
        failures = self._failures
        match FailureDecision.WAIT if self.failure or self.is_saving else failures.decide(self._calls, self._now):
            case FailureDecision.STOP:
                self._stop(failures.findings)
            case FailureDecision.SUSPECT_SILENT_HOSTS:
                self._stop([suspect_silent_hosts(self._inspect(), failures.findings[0], failures.by_rank)])
            case FailureDecision.DRAIN:
                packed = Packed(serialization.dumps((wait_for_devices, (), {})), [[] for _ in self._hosts])
                failures.since = self._now
                self._enqueue(GangCall("wait for the devices", packed, Kind.DRAIN))
            case FailureDecision.FAIL_THE_CALL:
                failed, self._failures = self._calls[0], FailureTracker(len(self._hosts))
                self._calls.clear()
                failed.future.set_exception(GangError(failures.findings[0], failures.findings))

    def _check_deadlines(self) -> None:
        if self.is_saving:
            return
        rank, quietest = min(enumerate(self._hosts), key=lambda pair: pair[1].heard_at)
        if self._now - quietest.heard_at > self._timeouts.heartbeat_s:
            self._on_host_lost(rank, TimeoutError(f"no heartbeat for {self._timeouts.heartbeat_s:g} s"))
        elif self._failures:
            self._resolve_failures()
        elif mismatch := diagnose_new_inputs(self._watchdog.progress):
            self._stop([mismatch])
        elif abandoned := self._look_for_deadlock():
            self._stop([abandoned])
        elif self._calls and (alarm := self._watchdog.check(self._calls[0], self._now)):
            self._handle_alarm(alarm)
        elif not self._warned_of_recompiling and (warning := diagnose_recompiling(self._watchdog.progress)):
            self._warned_of_recompiling = True
            self._observer.warning(warning)

    def _look_for_deadlock(self) -> Diagnosis | None:
        """tpu_ray's own calls have their deadlines."""
        call = self._calls[0] if self._calls else None
        if call is None or call.kind not in (Kind.PLAIN, Kind.SCRIPT) or call.own_deadline:
            return None
        # A look interrupts the hosts, so there must be a reason for it.
        progress, is_quiet = self._watchdog.progress, self._watchdog.quiet_s(call, self._now) > _QUIET_S
        if not (call.replies or any(own.ended or own.child_ended or (own.has_forked and is_quiet) for own in progress)):
            return None
        if self._deadlock is None or self._deadlock[0] != call.number:
            self._deadlock = call.number, DeadlockWatch(self._timeouts.collective_s, self._now)
        watch = self._deadlock[1]
        return watch.look(self._inspect(), self._now) if watch.is_due(self._now) else None

    def _handle_alarm(self, alarm: Alarm) -> None:
        views = self._inspect()
        # The alarm rests on a status that is up to a heartbeat old.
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
        for rank, answer in enumerate(self._actors.try_all(lambda _, actor: actor.inspect.remote(), _ANSWER_TIMEOUT_S)):
            progress, stack = (self._watchdog.progress[rank], None) if isinstance(answer, Exception) else answer
            idle = progress.ended or not self._calls or rank in self._calls[-1].replies
            views.append(HostView(rank, progress, stack, idle))
        return views

    def _let_runtimes_exit(self) -> None:
        """They wait for each other, so once a host is lost there is no point in waiting."""
        limit_s, late = self._timeouts.exit_s, []
        deadline = self._clock.now() + limit_s
        while (left_s := deadline - self._clock.now()) > 0:
            exit_runtime = partial(_exit_runtime, min(left_s, _EXIT_ROUND_S))
            answers = self._actors.try_all(exit_runtime, _ANSWER_TIMEOUT_S)
            self._show_output_so_far()
            late = [rank for rank, answer in enumerate(answers) if answer is False]
            if not late or any(isinstance(answer, Exception) for answer in answers):
                return
        if late:
            self._observer.status(
                f"The runtime has not exited within {limit_s:g} s (exit_s) on {name_hosts(late)}, and is killed there. "
                "On v5e and later, libtpu closes slowly without transparent huge pages."
            )

    def _show_output_so_far(self) -> None:
        """Polls have taken it, and what the hosts give when they are stopped comes after it."""
        for message in [self._inbox.get() for _ in range(self._inbox.qsize())]:
            if isinstance(message, Answer) and isinstance(message.body, bytes):
                self._handle(message)
            else:
                self._inbox.put(message)

    def _stop(self, findings: list[Diagnosis]) -> None:
        if self.failure:
            return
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
            self._clock.sleep(_LOST_TOGETHER_S)
        answers = self._actors.try_all(lambda _, actor: actor.stop.remote(), _ANSWER_TIMEOUT_S, self.unreachable)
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
        lost = self._actors.diagnose(silent)
        # A host that ended in any other way may only have followed the first.
        alike = [own for own in (*found, *lost) if own.summary == findings[0].summary]
        return [*(own for own in lost if own.cause in _HOST_GONE), *findings, *alike]


def _exit_runtime(wait_s: float, rank: int, actor: Any) -> Any:
    return actor.exit_runtime.remote(wait_s)


def _stopped_earlier(failure: GangError) -> GangError:
    first, *others = failure.findings
    futile = first.permanent or "restart()" in first.fix
    fix = first.fix if futile else f"Call gang.restart(): this stopped the runtimes. {first.fix}"
    again = replace(first, fix=fix)
    return GangError(again, [again, *others])
