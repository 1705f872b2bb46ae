"""Sends calls and follows them to their end, for one start of the runtimes.

One thread does all of it, so Ctrl-C can't leave a call sent to only some hosts.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray

from tpu_ray.diagnosis.agreement import diagnose_new_inputs
from tpu_ray.diagnosis.evidence import Exited, HostView, Raised
from tpu_ray.diagnosis.failure import diagnose_trouble, first_causes
from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError, Severity
from tpu_ray.diagnosis.pace import diagnose_recompiling
from tpu_ray.diagnosis.stall import diagnose_stall, diagnose_start
from tpu_ray.gang.calls import GangCall, Kind
from tpu_ray.gang.hosts import Hosts
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.output import HostOutput
from tpu_ray.gang.watchdog import Alarm, Watchdog
from tpu_ray.host.news import News
from tpu_ray.runtime import pickling
from tpu_ray.runtime.messages import Call, GaveUp, Notice, Reply, Reported, Started, Warned
from tpu_ray.timeouts import Timeouts

_TICK_S = 0.1
# After one host raises, the others get this long to return; then they are taken to be stuck in a collective.
_GRACE_S = 2
# After a host complains about a peer, the peer's own trouble gets this long to show.
_ECHO_GRACE_S = 4
_INSPECT_TIMEOUT_S = 4
_STOP_TIMEOUT_S = 5


class Monitor:
    def __init__(
        self, hosts: Hosts, generation: int, timeouts: Timeouts, observer: Observer, output: HostOutput
    ) -> None:
        self.failure: GangError | None = None
        """Why the runtimes were stopped."""
        self.notices: dict[int, Notice] = {}
        self.unreachable: set[int] = set()
        self._hosts = hosts
        self._ranks = range(len(hosts.actors))
        self._generation = generation
        self._timeouts = timeouts
        self._observer = observer
        self._output = output
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._accepting = threading.Lock()
        self._calls: deque[GangCall] = deque()
        self._calls_sent = 0
        self._now = 0.0
        self._watchdog = Watchdog(timeouts, len(self._ranks), self._now)
        self._heard_at = [self._now for _ in self._ranks]
        self._next_news = [1 for _ in self._ranks]
        self._early_news: list[dict[int, News]] = [{} for _ in self._ranks]
        self._troubles: dict[int, Diagnosis] = {}
        self._troubled_at = 0.0
        self._warnings: list[Diagnosis] = []
        self._runtime_gone = self._warned_of_recompiling = False
        self._thread = threading.Thread(target=self._run, name="tpu-ray-monitor", daemon=True)
        self._thread.start()

    def submit(self, call: GangCall) -> None:
        with self._accepting:
            if self.failure:
                raise _stopped_earlier(self.failure)
            self._inbox.put(partial(self._send, call))

    def stop(self, reason: Diagnosis) -> None:
        """Returns once the runtimes have ended. Calls in flight fail for this reason."""
        self._inbox.put(partial(self._stop, [reason]))
        self._thread.join()

    def _run(self) -> None:
        try:
            for rank in self._ranks:
                self._poll(rank)
            last_check = time.monotonic()
            while not self.failure:
                with suppress(Empty):
                    self._inbox.get(timeout=_TICK_S)()
                if self._troubles and self._inbox.empty():
                    self._settle()
                if (elapsed_s := time.monotonic() - last_check) >= _TICK_S and not self.failure:
                    # Time in which the driver itself was held up is not the hosts' fault.
                    self._now += min(elapsed_s, 1)
                    last_check = time.monotonic()
                    self._check()
        except Exception as error:
            summary = f"the driver lost touch with its gang: {error!r}"
            self._fail([Diagnosis(Cause.UNKNOWN, summary, "Check that Ray is still connected, and reserve again.")])
        while not self._inbox.empty():
            self._inbox.get()()

    def _send(self, call: GangCall) -> None:
        if self.failure:
            call.future.set_exception(_stopped_earlier(self.failure))
            return
        packed, call.packed = call.packed, None
        assert packed is not None
        call.number, call.began = self._calls_sent, self._now
        self._calls_sent += 1
        self._calls.append(call)
        message = Call(call.number, code=call.code, released=call.released)
        shared = ray.put(message) if call.code else message
        for rank, actor in enumerate(self._hosts.actors):
            method = actor.call.options(name=call.name)
            self._expect(rank, method.remote(self._generation, shared, packed.function, *packed.attachments[rank]))

    def _poll(self, rank: int) -> None:
        self._expect(rank, self._hosts.actors[rank].poll.remote(self._generation), polled=True)

    def _expect(self, rank: int, ref: Any, polled: bool = False) -> None:
        ref.future().add_done_callback(lambda future: self._inbox.put(partial(self._receive, rank, future, polled)))

    def _receive(self, rank: int, answer: Future[News], polled: bool) -> None:
        if self.failure or rank in self.unreachable:
            if not answer.exception() and answer.result().output:
                self._output.add(rank, answer.result().output)
            return
        if isinstance(error := answer.exception(), Exception):
            self._lose(rank, error)
            return
        news = answer.result()
        self._heard_at[rank] = self._now
        if polled:
            self._watchdog.observe_process(rank, news.stopped)
            self._poll(rank)
        self._early_news[rank][news.number] = news
        while self._next_news[rank] in self._early_news[rank]:
            self._read(rank, self._early_news[rank].pop(self._next_news[rank]))
            self._next_news[rank] += 1

    def _read(self, rank: int, news: News) -> None:
        if news.output:
            self._output.add(rank, news.output)
            self._watchdog.observe_output(self._now)
        self._watchdog.observe(rank, news.progress, self._now)
        for message in news.messages:
            match message:
                case Reply(number, outcome):
                    self._record(rank, self._calls[number - self._calls[0].number], outcome)
                case Exited(code=0) if self._calls and self._calls[0].kind is Kind.SCRIPT:
                    if rank not in self._calls[0].replies:
                        self._record(rank, self._calls[0], pickling.dumps(None))
                case Exited():
                    self._runtime_gone = True
                    self._trouble(rank, diagnose_trouble(rank, message, ""))
                case Started(pid):
                    self._observer.event("runtime_started", rank=rank, pid=pid)
                case Reported(step, metrics):
                    self._observer.event("report", rank=rank, step=step, metrics=metrics)
                case Warned(diagnosis) if diagnosis not in self._warnings:
                    self._warnings.append(diagnosis)
                    self._observer.warning(diagnosis)
                case GaveUp(raised) if self._calls:
                    self._trouble(rank, diagnose_trouble(rank, raised, self._calls[0].name))
                case Notice():
                    self.notices[rank] = message

    def _record(self, rank: int, call: GangCall, outcome: bytes | Raised) -> None:
        if isinstance(outcome, Raised):
            self._trouble(rank, diagnose_trouble(rank, outcome, call.name))
        call.replies[rank] = None if isinstance(outcome, Raised) else outcome
        while self._calls and len(self._calls[0].replies) == len(self._ranks):
            if None in self._calls[0].replies.values():
                return
            done = self._calls.popleft()
            if self._calls:
                self._calls[0].began = self._now
            done.future.set_result([done.replies[rank] or b"" for rank in self._ranks])

    def _lose(self, rank: int, error: Exception) -> None:
        self.unreachable.add(rank)
        self._runtime_gone = True
        # As its node goes, a host may report that its runtime died. The node is the cause.
        self._troubles.pop(rank, None)
        self._trouble(rank, self._hosts.diagnose(rank, error))

    def _trouble(self, rank: int, finding: Diagnosis) -> None:
        if not self._troubles:
            self._troubled_at = self._now
        if rank not in self._troubles or self._troubles[rank].cause is Cause.PEER_FAILED:
            self._troubles[rank] = finding

    def _settle(self) -> None:
        """Ends the trouble as soon as its cause is known, and whether the runtimes can stay."""
        if self.failure:
            return
        findings = first_causes(list(self._troubles.values()))
        waited_s = self._now - self._troubled_at
        all_replied = bool(self._calls) and len(self._calls[0].replies) == len(self._ranks)
        if findings[0].cause is Cause.PEER_FAILED:
            if waited_s > _ECHO_GRACE_S or len(self._troubles) == len(self._ranks):
                self._stop(self._blame_the_quiet(findings[0]))
        elif self._runtime_gone or waited_s > _GRACE_S:
            self._stop(findings)
        elif all_replied:
            echoed = any(finding.cause is Cause.PEER_FAILED for finding in self._troubles.values())
            if echoed or len(self._calls) > 1 or self._calls[0].kind is not Kind.PLAIN:
                self._stop(findings)
            else:
                self._troubles = {}
                self._calls.popleft().future.set_exception(GangError(findings[0], findings))

    def _blame_the_quiet(self, echo: Diagnosis) -> list[Diagnosis]:
        """Hosts complain about a peer, and no peer has failed: it is one of those that don't complain."""
        views = self._inspect()
        if silent := [view.rank for view in views if view.stack is None]:
            self.unreachable.update(silent)
            return first_causes([self._hosts.diagnose(rank, TimeoutError("its actor is silent")) for rank in silent])
        stall = diagnose_stall(views, "hosts gave up waiting for a peer", "stall_timeout_s")
        quiet = [rank for rank in self._ranks if rank not in self._troubles]
        suspects = [rank for rank in stall.hosts if rank in quiet] or (quiet if len(quiet) == 1 else [])
        if not suspects:
            return [replace(echo, hosts=[], alternatives=[Cause.NETWORK_BLOCKED, Cause.PROGRAM_MISMATCH])]
        summary = "the other hosts gave up waiting for it in a collective"
        fix = "Every host must make the same collective calls, at about the same time. Look at this host's stack."
        evidence = f"{stall.evidence}\n{echo.evidence.splitlines()[-1] if echo.evidence else ''}"
        return [Diagnosis(Cause.HOST_STALLED, summary, fix, suspects, evidence, [Cause.PROGRAM_MISMATCH])]

    def _check(self) -> None:
        for rank in self._ranks:
            if self._now - self._heard_at[rank] > self._timeouts.heartbeat_s and rank not in self.unreachable:
                self._lose(rank, TimeoutError(f"no heartbeat for {self._timeouts.heartbeat_s:g} s"))
        if self._troubles:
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
        if alarm.while_starting:
            finding = diagnose_start(views, alarm.waited_s)
        else:
            finding = diagnose_stall(views, alarm.what, alarm.setting)
        if alarm.fatal:
            self.unreachable.update(view.rank for view in views if view.stack is None)
            self._stop([finding])
        else:
            self._observer.warning(replace(finding, severity=Severity.WARNING))

    def _inspect(self) -> list[HostView]:
        answers = self._hosts.try_all(lambda _, actor: actor.inspect.remote(), _INSPECT_TIMEOUT_S)
        return [
            HostView(rank, self._watchdog.progress[rank], None)
            if isinstance(answer, Exception)
            else HostView(rank, *answer, idle=not self._calls or rank in self._calls[-1].replies)
            for rank, answer in enumerate(answers)
        ]

    def _stop(self, findings: list[Diagnosis]) -> None:
        if self.failure:
            return
        self._fail(findings, before_waking=self._stop_runtimes)

    def _stop_runtimes(self) -> None:
        outputs = self._hosts.try_all(lambda _, actor: actor.stop.remote(), _STOP_TIMEOUT_S, self.unreachable)
        for rank, output in enumerate(outputs):
            if isinstance(output, Exception):
                self.unreachable.add(rank)
            elif output:
                self._output.add(rank, output)

    def _fail(self, findings: list[Diagnosis], before_waking: Callable[[], None] = lambda: None) -> None:
        with self._accepting:
            self.failure = self.failure or GangError(findings[0], findings)
        try:
            before_waking()
        finally:
            while self._calls:
                self._calls.popleft().future.set_exception(GangError(findings[0], findings))


def _stopped_earlier(failure: GangError) -> GangError:
    first, *others = failure.findings
    fix = first.fix if "restart()" in first.fix else f"Call gang.restart(): this stopped the runtimes. {first.fix}"
    again = replace(first, fix=fix)
    return GangError(again, [again, *others])
