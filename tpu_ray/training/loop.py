"""The step loop. The driver numbers the steps, so all hosts agree on where to pause, save or stop."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from statistics import fmean

from tpu_ray.diagnosis.agreement import diagnose_state
from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.gang.calls import PendingCall
from tpu_ray.gang.crew import Crew
from tpu_ray.memory.watch import MemoryWatch
from tpu_ray.training.checkpoints import Checkpoints
from tpu_ray.training.faults import Fault
from tpu_ray.training.goodput import Goodput
from tpu_ray.training.interrupts import Interrupts
from tpu_ray.training.plan import TrainingPlan
from tpu_ray.training.programs import CompiledPrograms
from tpu_ray.training.recovery import Recovery
from tpu_ray.training.remote import Trainers
from tpu_ray.training.step_log import StepLog
from tpu_ray.training.trainer import StepReport, Trainer
from tpu_ray.workload import Workload

_NOTICE_POLL_S = 0.5
# Short steps share a call of up to this length, and so its cost. Under a second, its answer is also the heartbeat.
# A longer one would delay the save after a notice.
_CALL_S = 0.9
_MOST_STEPS_PER_CALL = 100
# One runs while the next waits on the hosts, so the devices never wait for the driver.
_CALLS_IN_FLIGHT = 2


class Training:
    def __init__(
        self,
        crew: Crew,
        plan: TrainingPlan,
        place_workload: Callable[[], Callable[[], Workload]],
        checkpoints: Checkpoints | None,
        goodput: Goodput,
        interrupts: Interrupts,
        lose_host: Callable[[int], None],
    ) -> None:
        """`place_workload` readies a new set of hosts, and gives what builds the workload on them."""
        self.step = 0
        self.log = StepLog(crew, goodput)
        self.memory = MemoryWatch(crew.observer, plan.memory_every_s)
        self.recovery = Recovery(crew, plan.retry, lambda: self.log.furthest)
        self.checksums: dict[str, int] = {}
        self._crew, self._plan, self._checkpoints = crew, plan, checkpoints
        self._goodput, self._interrupts, self._lose_host = goodput, interrupts, lose_host
        self._place_workload = place_workload
        self._placed: tuple[object, Callable[[], Workload]] | None = None
        self._programs = CompiledPrograms(crew, plan.compile_cache)
        self._faults = list(plan.faults)
        self._trainers: Trainers | None = None
        self._has_started = False
        self._notice: Diagnosis | None = None
        self._notices_polled_at = 0.0

    def finish(
        self, then: Callable[[Trainers], None], before_stopping: Callable[[Trainers], None] | None = None
    ) -> None:
        """Trains to the last step, and calls `then` with the final state in place. Recovers from failures in either."""

        def work() -> None:
            trainers = self._trainers = self._trainers or self._start()
            with self._interrupts.deferred(self._crew.observer.status):
                self._train(trainers)
                if before_stopping and (self._interrupts.received or self.step < self._plan.steps):
                    before_stopping(trainers)
            if self._interrupts.received:
                raise KeyboardInterrupt
            if self._notice and self.step < self._plan.steps:
                raise GangError(self._notice)
            then(trainers)

        self.recovery.run(work, self._forget_runtimes)

    def evaluate(self) -> dict[str, float]:
        """The mean of each metric over the held-out batches; empty if the workload has no `evaluate`."""
        values: dict[str, list[float]] = defaultdict(list)

        def run_batches(trainers: Trainers) -> None:
            values.clear()
            if trainers.run(Trainer.can_evaluate)[0]:
                for index in range(1, self._plan.eval_batches + 1):
                    if self._programs.prepare(trainers, "evaluate", index):
                        self._goodput.book("compiling")
                    for name, value in trainers.watched(Trainer.evaluate, index).result()[0].items():
                        values[name].append(value)
                    self._goodput.book("evaluating")

        self.finish(run_batches)
        return {name: fmean(series) for name, series in values.items()}

    def _forget_runtimes(self) -> None:
        self._trainers = self._notice = None
        self._goodput.book("recovering")
        if self._interrupts.received:
            raise KeyboardInterrupt

    def _start(self) -> Trainers:
        # A new actor has a new folder, even on the same host.
        if self._placed is None or self._placed[0] != self._crew.hosts.actors:
            self._placed = list(self._crew.hosts.actors), self._place_workload()
        trainers = Trainers(self._crew, self._placed[1], self._plan, self._programs.exported)
        self._book_start()
        if self._programs.exported is None:
            self._prepare_step(trainers, 1)
        if self._checkpoints:
            self.step = self._checkpoints.restore(trainers, lambda: self._check(trainers), must=not self._has_started)
        else:
            self.step = 0
        if self.step:
            self._crew.observer.event("restored", step=self.step)
        else:
            trainers.run(Trainer.initialize)
            self._check(trainers)
        if self._checkpoints and self.step and not self._has_started:
            for entry in self._checkpoints.history(self.step):
                self._crew.observer.event("step_replayed", **entry)
                self.log.loss = float(entry["metrics"]["train/loss"])
            self.log.furthest = self.step
        self._book_start()
        self._has_started = True
        if self.step < self._plan.steps:
            self._prepare_step(trainers, self.step + 1)
        return trainers

    def _book_start(self) -> None:
        self._goodput.book("recovering" if self.recovery.restarts else "startup")

    def _prepare_step(self, trainers: Trainers, step: int) -> None:
        if self._programs.prepare(trainers, "step", step):
            self._goodput.book("compiling")

    def _train(self, trainers: Trainers) -> None:
        plan, checkpoints = self._plan, self._checkpoints
        while self.step < plan.steps and not self._should_stop():
            self._run_stretch(trainers)
            if checkpoints and self.step % checkpoints.every == 0:
                self._save(trainers)
            elif self.step % plan.check_every == 0 or self.step == plan.steps:
                self._check(trainers)
        if checkpoints:
            self._save(trainers)
            checkpoints.finish(trainers)
            self._goodput.book("saving")

    def _run_stretch(self, trainers: Trainers) -> None:
        """Runs up to the next step after which something else is due, or until a stop is asked for."""
        periods = [self._plan.check_every, *([self._checkpoints.every] if self._checkpoints else [])]
        fault = self._take_fault(self.step + 1)
        last = min(
            self._plan.steps,
            *((self.step // period + 1) * period for period in periods),
            *([self.log.furthest] if self.log.furthest > self.step else []),  # Repeated steps are booked apart.
            *(later.step - 1 for later in self._faults if later.step > self.step + 1),
        )
        pending: deque[PendingCall] = deque()
        unsent = range(self.step + 1, last + 1)
        while steps := unsent[: self._steps_per_call()]:
            pending.append(trainers.watched(Trainer.train, steps, fault, self.memory.is_due(steps[0])))
            unsent, fault = unsent[len(steps) :], None
            if len(pending) == _CALLS_IN_FLIGHT and self._take(trainers, pending.popleft()):
                break
            if self._should_stop():
                break
        pending.append(trainers.watched(Trainer.drain))
        held = [self._take(trainers, call) for call in pending]
        if held[-1]:
            self._prepare_step(trainers, self.step + 1)

    def _steps_per_call(self) -> int:
        call_s = min(max(_CALL_S, self._crew.hosts.round_s), self._plan.memory_every_s)
        fitting = int(call_s / self.log.step_s) if self.log.step_s else 1
        # The first steps say little: their batches were loaded ahead.
        return max(1, min(fitting, self.log.count // 2, _MOST_STEPS_PER_CALL))

    def _take(self, trainers: Trainers, call: PendingCall) -> bool:
        """True if the hosts are holding a step back."""
        reports: list[StepReport] = call.result()
        for by_host in zip(*(report.finished for report in reports), strict=True):
            entry = self.log.add(by_host)
            self.step = entry["step"]
            if self._checkpoints:
                self._checkpoints.record(entry)
        if readings := [reading for report in reports for reading in report.memory]:
            self.memory.add(self.step, readings)
        if self._checkpoints:
            self._checkpoints.advance(trainers, any(report.saving for report in reports))
        return reports[0].held

    def _take_fault(self, step: int) -> Fault | None:
        fault = next((fault for fault in self._faults if fault.step == step), None)
        if fault:
            self._faults.remove(fault)
            self._crew.observer.event("fault", kind=fault.kind, rank=fault.host, step=step)
            if fault.kind == "node_loss":
                self._lose_host(fault.host)
        return fault

    def _should_stop(self) -> bool:
        told = self._crew.monitor and self._crew.monitor.notices
        if not self._notice and (told or time.monotonic() - self._notices_polled_at > _NOTICE_POLL_S):
            self._notices_polled_at = time.monotonic()
            if notices := self._crew.notices():
                summary = f"a preemption was announced: {notices[min(notices)].reason}"
                fix = (
                    "Once there is a slice again, run the command with resume=RUN_FOLDER, or auto with checkpoint.dir."
                )
                self._notice = Diagnosis(Cause.PREEMPTED, summary, fix, sorted(notices))
        return bool(self._notice or self._interrupts.received)

    def _check(self, trainers: Trainers) -> dict[str, int]:
        by_host: list[dict[str, int]] = trainers.watched(Trainer.checksums).result()
        if "state" not in self._crew.spec.skip_checks and (finding := diagnose_state(self.step, by_host)):
            raise GangError(finding)
        self.checksums = by_host[0]
        return self.checksums

    def _save(self, trainers: Trainers) -> None:
        assert self._checkpoints is not None
        if self.step and self.step != self._checkpoints.step:
            self._checkpoints.start_save(trainers, self.step, self._check(trainers))
            self._crew.observer.event("saving", step=self.step)
            self._goodput.book("saving")
