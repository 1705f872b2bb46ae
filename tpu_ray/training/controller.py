"""The step loop. The driver numbers the steps, so all hosts agree on where to pause, save or stop."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import fmean

from tpu_ray.checkpoint.identity import changes_workload, describe_changes
from tpu_ray.checkpoint.manager import CheckpointManager
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.signals import Interrupts
from tpu_ray.diagnosis.agreement import diagnose_state
from tpu_ray.diagnosis.divergence import diverged_state
from tpu_ray.gang.calls import PendingCall
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.preemption import NoticeWatch
from tpu_ray.gang.recovery import Recovery
from tpu_ray.training.compile import CompiledPrograms
from tpu_ray.training.config import Fault, TrainConfig
from tpu_ray.training.goodput import Goodput
from tpu_ray.training.memory_watch import MemoryWatch
from tpu_ray.training.steps import StepLog
from tpu_ray.training.worker import StateCheck, StepReport, TrainWorker
from tpu_ray.training.worker_group import TrainWorkerGroup
from tpu_ray.workload import Workload

# Short steps share a call of up to this length, and so its cost. Under a second, its answer is also the heartbeat.
# A longer one would delay the save after a notice.
_CALL_S = 0.9
_MAX_STEPS_PER_CALL = 100
# One runs while the next waits on the hosts, so the devices never wait for the driver.
_CALLS_IN_FLIGHT = 2


class TrainController:
    def __init__(
        self,
        gang: GangController,
        plan: TrainConfig,
        place_workload: Callable[[], Callable[[], Workload]],
        checkpoints: CheckpointManager | None,
        goodput: Goodput,
        interrupts: Interrupts,
        lose_host: Callable[[int], None],
    ) -> None:
        """`place_workload` readies a new set of hosts, and gives what builds the workload on them."""
        self.step = 0
        self.log = StepLog(gang, goodput)
        self.memory = MemoryWatch(gang.observer, plan.memory_every_s)
        self.recovery = Recovery(
            gang, plan.retry, lambda: self.log.furthest, lambda: (checkpoints and checkpoints.step) or 0
        )
        self.checksums: dict[str, int] = {}
        self._gang, self._plan, self._checkpoints = gang, plan, checkpoints
        self._goodput, self._interrupts, self._lose_host = goodput, interrupts, lose_host
        self._place_workload = place_workload
        self._placed: tuple[object, Callable[[], Workload]] | None = None
        self._programs = CompiledPrograms(gang, plan.compile_cache)
        self._faults = list(plan.faults)
        self._workers: TrainWorkerGroup | None = None
        self._has_started = False
        self._notices = NoticeWatch(gang)
        self._changed_at: int | None = None
        """The step after which `resume_allow` has changed a setting."""
        self._halt: Diagnosis | None = None
        self._stepping = threading.Lock()
        self._non_finite_at_start: frozenset[str] | None = None

    def finish(
        self,
        then: Callable[[TrainWorkerGroup], None],
        before_stopping: Callable[[TrainWorkerGroup], None] | None = None,
    ) -> None:
        """Trains to the last step, and calls `then` with the final state in place. Recovers from failures in either."""

        def work() -> None:
            workers = self._workers = self._workers or self._start()
            self._notices = NoticeWatch(self._gang)
            with self._stepping, self._interrupts.deferred(self._gang.observer.status), self._notices.polling():
                self._train(workers)
                if before_stopping and (self._interrupts.received or self.step < self._plan.steps):
                    before_stopping(workers)
            if self._interrupts.received:
                raise KeyboardInterrupt
            if self.step < self._plan.steps and (reason := self._reason_to_stop()):
                raise GangError(reason)
            then(workers)

        try:
            self.recovery.run(work, self._forget_runtimes)
        except GangError as error:
            if self._checkpoints and error.diagnosis.cause is Cause.STORAGE_ERROR:
                self._checkpoints.free_space()
            raise

    def halt(self, reason: Diagnosis, timeout_s: float) -> None:
        """For another thread. Has the hosts save and stop for good, and waits that long for it."""
        self._halt = reason
        if self._stepping.acquire(timeout=timeout_s):
            self._stepping.release()

    def evaluate(self) -> dict[str, float]:
        """The mean of each metric over the held-out batches; empty if the workload has no `evaluate`."""
        values: dict[str, list[float]] = defaultdict(list)

        def run_batches(workers: TrainWorkerGroup) -> None:
            values.clear()
            if workers.run(TrainWorker.can_evaluate)[0]:
                for index in range(1, self._plan.eval_batches + 1):
                    if self._programs.prepare(workers, "evaluate", index):
                        self._goodput.book("compiling")
                    for name, value in workers.watched(TrainWorker.evaluate, index).result()[0].items():
                        values[name].append(value)
                    self._goodput.book("evaluating")

        self.finish(run_batches)
        return {name: fmean(series) for name, series in values.items()}

    def _forget_runtimes(self) -> None:
        self._workers = None
        self._goodput.book("recovering")
        if self._interrupts.received:
            raise KeyboardInterrupt

    def _start(self) -> TrainWorkerGroup:
        # A new actor has a new folder, even on the same host.
        if self._placed is None or self._placed[0] != self._gang.hosts.actors:
            self._placed = list(self._gang.hosts.actors), self._place_workload()
        workers = TrainWorkerGroup(self._gang, self._placed[1], self._plan, self._programs.exported)
        self._book_start()
        if self._programs.exported is None:
            self._prepare_step(workers, 1)
        self._load_state(workers)
        self._book_start()
        self._has_started = True
        if self.step < self._plan.steps:
            self._prepare_step(workers, self.step + 1)
        return workers

    def _load_state(self, workers: TrainWorkerGroup) -> None:
        checkpoints, observer = self._checkpoints, self._gang.observer
        if is_initial := self._non_finite_at_start is None:
            # A mask or a best loss so far may be infinite by design.
            workers.run(TrainWorker.initialize)
            self._non_finite_at_start = self._inspect(workers).non_finite
        inspect = partial(self._inspect, workers)
        self.step = checkpoints.restore(workers, inspect, must=not self._has_started) if checkpoints else 0
        if self.step:
            observer.event("restored", step=self.step)
        elif not is_initial:
            workers.run(TrainWorker.initialize)
            self._check(workers)
        changes = checkpoints.changes() if checkpoints else {}
        if self.step and changes_workload(changes):
            workers.run(TrainWorker.reset_hyperparameters)
            self._check(workers)
        self.log.last_finite = min(self.log.last_finite, self.step)
        if checkpoints and self.step and not self._has_started:
            self._replay(checkpoints)
        if changes and self.step != self._changed_at:
            self._changed_at = self.step
            lines = "; ".join(describe_changes(changes))
            observer.status(f"After step {self.step}, as resume_allow permits: {lines}")
            tags = {f"settings_changed.step_{self.step}": lines}
            observer.event("settings_changed", step=self.step, changes=changes, tags=tags)

    def _replay(self, checkpoints: CheckpointManager) -> None:
        self.log.furthest = self.log.last_finite = self.step
        for entry in checkpoints.history(self.step):
            self._gang.observer.event("step_replayed", **entry)
            self.log.loss = float(entry["metrics"]["train/loss"])
            if math.isfinite(self.log.loss):
                self.log.last_finite = entry["step"]

    def _book_start(self) -> None:
        self._goodput.book("recovering" if self.recovery.restarts else "startup")

    def _prepare_step(self, workers: TrainWorkerGroup, step: int) -> None:
        if self._programs.prepare(workers, "step", step):
            self._goodput.book("compiling")

    def _train(self, workers: TrainWorkerGroup) -> None:
        checkpoints = self._checkpoints
        try:
            self._run_steps(workers)
        except GangError as error:
            if not checkpoints or error.diagnosis.cause is not Cause.DIVERGED:
                raise
            with suppress(GangError):
                checkpoints.finish(workers)  # A save that was under way is of a good state.
            # A finite state can be so far gone that its first loss is not, and then no new setting can help.
            restored = self._changed_at
            if not (restored and restored == self.log.last_finite and checkpoints.pass_over(restored)):
                raise
            self._gang.observer.status(f"The state of step {restored} diverges at once, so an earlier one is used")
            workers.watched(TrainWorker.drain).result()
            self._load_state(workers)
            self._prepare_step(workers, self.step + 1)
            self._train(workers)

    def _run_steps(self, workers: TrainWorkerGroup) -> None:
        plan, checkpoints = self._plan, self._checkpoints
        while self.step < plan.steps and not self._should_stop():
            self._run_stretch(workers)
            if self.log.bad_steps(self.step):  # They may yet turn out to be where the run diverged.
                continue
            if checkpoints and checkpoints.is_due(self.step):
                self._save(workers)
            elif self.step % plan.check_every == 0:
                self._check(workers)
        if checkpoints:
            self._save(workers)
            checkpoints.finish(workers)
            self._goodput.book("saving")
        else:
            self._check(workers)

    def _run_stretch(self, workers: TrainWorkerGroup) -> None:
        """Runs up to the next step after which something else is due, or until a stop is asked for."""
        periods = [self._plan.check_every, *([self._checkpoints.every] if self._checkpoints else [])]
        faults = self._take_faults(self.step + 1)
        last = min(
            self._plan.steps,
            *((self.step // period + 1) * period for period in periods),
            *([self.log.furthest] if self.log.furthest > self.step else []),  # Repeated steps are booked apart.
            *([self.step + 1] if self._checkpoints and self._checkpoints.is_due(self.step) else []),  # A save is owed.
            *(later.step - 1 for later in self._faults if later.step > self.step + 1),
        )
        pending: deque[PendingCall] = deque()
        unsent = range(self.step + 1, last + 1)
        while steps := unsent[: self._steps_per_call()]:
            pending.append(workers.watched(TrainWorker.train, steps, faults, self.memory.is_due(steps[0])))
            unsent, faults = unsent[len(steps) :], []
            if len(pending) == _CALLS_IN_FLIGHT and self._take(workers, pending.popleft()):
                break
            if self._should_stop():
                break
        pending.append(workers.watched(TrainWorker.drain))
        held = [self._take(workers, call) for call in pending]
        if held[-1]:
            self._prepare_step(workers, self.step + 1)

    def _steps_per_call(self) -> int:
        call_s = min(max(_CALL_S, self._gang.hosts.round_s), self._plan.memory_every_s)
        fitting = int(call_s / self.log.step_s) if self.log.step_s else 1
        # The first steps say little: their batches were loaded ahead.
        return max(1, min(fitting, self.log.count // 2, _MAX_STEPS_PER_CALL))

    def _take(self, workers: TrainWorkerGroup, call: PendingCall) -> bool:
        """True if the hosts are holding a step back."""
        reports: list[StepReport] = call.result()
        for by_host in zip(*(report.finished for report in reports), strict=True):
            entry = self.log.add(by_host)
            self.step = entry["step"]
            self.log.require_finite(self.step, self._plan.max_bad_steps)
            if self._checkpoints:
                self._checkpoints.record(entry)
        if readings := [reading for report in reports for reading in report.memory]:
            self.memory.add(self.step, readings)
        if self._checkpoints:
            self._checkpoints.advance(workers, any(report.saving for report in reports))
        return reports[0].held

    def _take_faults(self, step: int) -> list[Fault]:
        """One for each host. A second strikes when the step is run again."""
        faults = list({fault.host: fault for fault in reversed(self._faults) if fault.step == step}.values())
        for fault in reversed(faults):
            self._faults.remove(fault)
            self._gang.observer.event("fault", kind=fault.kind, rank=fault.host, step=step)
            if fault.kind == "node_loss":
                self._lose_host(fault.host)
        return faults

    def _reason_to_stop(self) -> Diagnosis | None:
        return self._halt or self._notices.preemption()

    def _should_stop(self) -> bool:
        return bool(self._interrupts.received or self._reason_to_stop())

    def _inspect(self, workers: TrainWorkerGroup) -> StateCheck:
        """Raises if the hosts' copies differ. Arrays that began with NaN or infinity in them are not counted."""
        by_host: list[StateCheck] = workers.watched(TrainWorker.checksums).result()
        skipped, checksums = self._gang.spec.skip_checks, [host.checksums for host in by_host]
        if "state" not in skipped and (finding := diagnose_state(self.step, checksums)):
            raise GangError(finding)
        self.checksums = checksums[0]
        non_finite = frozenset(name for host in by_host for name in host.non_finite if "finite" not in skipped)
        return StateCheck(self.checksums, non_finite.difference(self._non_finite_at_start or ()))

    def _check(self, workers: TrainWorkerGroup) -> dict[str, int]:
        if non_finite := self._inspect(workers).non_finite:
            raise GangError(diverged_state(self.step, non_finite))
        return self.checksums

    def _save(self, workers: TrainWorkerGroup) -> None:
        assert self._checkpoints is not None
        if self.step and self.step != self._checkpoints.step:
            self._checkpoints.start_save(workers, self.step, self._check(workers))
            self._gang.observer.event("saving", step=self.step)
            self._goodput.book("saving")
